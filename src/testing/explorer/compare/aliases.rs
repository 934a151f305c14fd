//! Names that are the same in every run, for the namespaces and objects whose own names are not.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::testing::{collection::Collection, history::History};

/// What stands for the run's namespace, in a step and in a failure.
pub(in crate::testing::explorer) const NAMESPACE: &str = "$NAMESPACE";

/// The aliases of one run.
#[derive(Clone)]
pub(in crate::testing::explorer) struct Aliases {
    /// The run's namespace. A `Scenario` does not say, so any that it wrote to counts as its own.
    namespace: Option<String>,
    history: History,
    pub(super) made_up: Arc<MadeUpNames>,
}

/// The names that the operator makes up itself, at random or from a UID.
#[derive(Default)]
pub(super) struct MadeUpNames {
    /// The resource and name of each object that both clean runs wrote.
    stable: BTreeSet<(String, String)>,
    /// For each resource, how the other names begin.
    prefixes: BTreeMap<String, BTreeSet<String>>,
}

impl Aliases {
    /// The names that are made up are taken over from the aliases of a `clean` run.
    pub(in crate::testing::explorer) fn new(
        namespace: Option<&str>,
        history: &History,
        clean: Option<&Self>,
    ) -> Self {
        Self {
            namespace: namespace.map(str::to_owned),
            history: history.clone(),
            made_up: clean.map(|it| it.made_up.clone()).unwrap_or_default(),
        }
    }

    /// The name itself, or `prefix*` for one that was generated or made up.
    pub(in crate::testing::explorer) fn name(&self, collection: &Collection, name: &str) -> String {
        if let Some(prefix) = self.history.prefix_of(name) {
            return format!("{}*", self.without_namespace(&prefix));
        }
        // A `Scenario` may read its Namespace before it has written anything there.
        if self.namespace.is_none() && collection.is_core("namespaces") {
            return NAMESPACE.to_owned();
        }
        let name = self.without_namespace(name);
        self.made_up.alias(&collection.resource, name)
    }

    /// The resource and the alias of the name.
    pub(in crate::testing::explorer) fn label(
        &self,
        collection: &Collection,
        name: &str,
    ) -> String {
        format!("{} {}", collection.resource, self.name(collection, name))
    }

    /// What an object is compared under, and printed as. Several objects may share it.
    pub(in crate::testing::explorer) fn key(&self, collection: &Collection, name: &str) -> String {
        let key = self.label(collection, name);
        match &collection.namespace {
            Some(namespace) => format!("{key} in {}", self.without_namespace(namespace)),
            None => key,
        }
    }

    /// A function that puts the aliases into a text, such as a status that lists some pods.
    pub(super) fn replacer(&self) -> impl Fn(&str) -> String + use<> {
        // Longer names go first, since a shorter one may be a part of them.
        let mut replacements = BTreeMap::new();
        for record in self.history.records() {
            let alias = self.name(&record.collection, &record.name);
            if alias != record.name {
                replacements.insert((Reverse(record.name.len()), record.name), alias);
            }
        }
        for namespace in self.namespaces() {
            replacements.insert((Reverse(namespace.len()), namespace), NAMESPACE.to_owned());
        }
        move |text| {
            let mut text = text.to_owned();
            for ((_, name), alias) in &replacements {
                text = text.replace(name, alias);
            }
            text
        }
    }

    fn namespaces(&self) -> Vec<String> {
        match &self.namespace {
            Some(namespace) => vec![namespace.clone()],
            None => self.history.namespaces(),
        }
    }

    fn without_namespace(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for namespace in self.namespaces() {
            text = text.replace(&namespace, NAMESPACE);
        }
        text
    }

    fn written_names(&self) -> BTreeSet<(String, String)> {
        let mut names = BTreeSet::new();
        for record in self.history.records() {
            let name = self.name(&record.collection, &record.name);
            names.insert((record.collection.resource, name));
        }
        names
    }
}

impl MadeUpNames {
    /// A name that only one clean run has is made up, if the other has such a name too.
    pub(super) fn learn(first: &Aliases, second: &Aliases) -> Self {
        let first = first.written_names();
        let second = second.written_names();
        let mut prefixes: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for (resource, name) in first.difference(&second) {
            let others = second.difference(&first).filter(|(it, _)| it == resource);
            let shared = others.map(|(_, other)| shared_prefix(name, other));
            if let Some(longest) = shared.max_by_key(|prefix| prefix.len()) {
                let known = prefixes.entry(resource.clone()).or_default();
                known.insert(longest.to_owned());
            }
        }
        Self {
            stable: first.intersection(&second).cloned().collect(),
            prefixes,
        }
    }

    fn alias(&self, resource: &str, name: String) -> String {
        let Some(prefixes) = self.prefixes.get(resource) else {
            return name;
        };
        if self.stable.contains(&(resource.to_owned(), name.clone())) {
            return name;
        }
        // Of the prefixes that fit, the last in order is the longest.
        match prefixes.iter().rfind(|prefix| name.starts_with(*prefix)) {
            Some(prefix) => format!("{prefix}*"),
            None => name,
        }
    }
}

/// How two names begin, up to a separator. Two random endings may begin alike by chance.
fn shared_prefix<'a>(name: &'a str, other: &str) -> &'a str {
    let prefixes = name.rmatch_indices(['-', '.', ':']);
    prefixes
        .map(|(at, _)| &name[..=at])
        .find(|prefix| other.starts_with(prefix))
        .unwrap_or_default()
}
