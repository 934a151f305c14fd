//! Hierarchical RBAC: copies Roles and RoleBindings into every descendant namespace.

#[path = "../common/mod.rs"]
mod common;
mod reach;
mod rule;
mod selector;
mod tree;

use std::{process::ExitCode, sync::Arc, time::Duration};

use clap::Parser;
use common::{Host, Mode};
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    core::v1::Namespace,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, ResourceExt,
    api::Patch,
    core::NamespaceScope,
    runtime::controller::{Action, Config},
};
use kube_steady::{
    Access, Cache, Driver, Error, ReadinessGate, Report, Result,
    cache::Object,
    gate::{Gates, guarded},
    propagation::Propagator,
};
use rule::{INHERITED_FROM, Inherit};
use serde::Serialize;
use tree::Tree;

const OWNER: &str = "propagate-rbac";

/// Copies the Roles and RoleBindings of each namespace into all its descendants, and keeps the tree
/// labels of the hierarchical-namespaces controller (HNC).
///
/// A namespace's parent is spec.parent of its HierarchyConfiguration. A cycle, a missing parent or a
/// configuration that has vanished freezes the subtree. It finds the cluster as kubectl does.
#[derive(Parser)]
struct Args {
    /// Take over the copies that HNC made. Stop HNC first
    #[arg(long)]
    adopt: bool,
    #[command(flatten)]
    flags: common::Flags,
}

struct Operator {
    tree: Tree,
    roles: Propagator<Role, Inherit>,
    bindings: Propagator<RoleBinding, Inherit>,
    namespaces: Api<Namespace>,
    leadership: Gates,
    dry_run: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    Sweep,
    Namespace(String),
    Role(String, String),
    Binding(String, String),
}

fn main() -> ExitCode {
    let args = Args::parse();
    common::operate(OWNER, &args.flags, async |host| run(host, &args).await)
}

async fn run(host: &mut Host<'_>, args: &Args) -> anyhow::Result<()> {
    let tree = Tree::start(&host.client);
    let operator = Operator {
        roles: propagator(host, args, &tree),
        // A binding's roleRef cannot change in place.
        bindings: propagator(host, args, &tree).recreate(true),
        namespaces: Api::all(host.client.clone()),
        leadership: host.leadership(),
        dry_run: args.flags.dry_run,
        tree: tree.clone(),
    };
    let (roles, bindings) = (
        operator.roles.cache().clone(),
        operator.bindings.cache().clone(),
    );
    host.check("hierarchy", tree.gate());
    host.check("roles", roles.clone());
    host.check("rolebindings", bindings.clone());
    let access = [
        operator.roles.required_access(),
        operator.bindings.required_access(),
        vec![Access::to::<Namespace>(["patch"])],
    ];

    match host.begin(access.concat()).await? {
        Mode::Exit => Ok(()),
        Mode::Once => common::once(Duration::ZERO, async || operator.sweep().await).await,
        Mode::Loop => {
            let (moved, changed) = (tree.clone(), tree.clone());
            let driver = Driver::for_keys(stream::iter([Work::Sweep]).chain(stream::pending()))
                .watches(&tree.configurations, move |it| {
                    moved.touched_by(it).into_iter().map(Work::Namespace)
                })
                .watches(&tree.namespaces, move |it| {
                    changed
                        .subtree(&it.name_any())
                        .into_iter()
                        .map(Work::Namespace)
                })
                .watches(&roles, |it| {
                    it.namespace()
                        .map(|namespace| Work::Role(namespace, it.name_any()))
                })
                .watches(&bindings, |it| {
                    it.namespace()
                        .map(|namespace| Work::Binding(namespace, it.name_any()))
                })
                .gate(tree.gate())
                .gate(host.leadership())
                // Keys overlap in the copies that they cover. Each call is concurrent in itself.
                .with_config(Config::default().concurrency(1));
            common::drive(driver.run(reconcile, |_, error, _| error.action(), Arc::new(operator)))
                .await
        }
    }
}

fn propagator<K>(host: &Host<'_>, args: &Args, tree: &Tree) -> Propagator<K, Inherit>
where
    K: Object<DynamicType = (), Scope: NamespaceScope> + Serialize,
{
    let adopt = args.adopt;
    Propagator::new(
        Cache::<K>::builder(host.client.clone()),
        OWNER,
        Inherit {
            tree: tree.clone(),
            dry_run: args.flags.dry_run,
        },
    )
    .transform(|copy| {
        let origin = copy.namespace().unwrap_or_default();
        copy.labels_mut().insert(INHERITED_FROM.into(), origin);
    })
    .adopt(move |object| {
        object
            .labels()
            .get(INHERITED_FROM)
            .filter(|_| adopt)
            .cloned()
    })
    .dry_run(args.flags.dry_run)
    .gate(tree.gate())
    .gate(host.leadership())
}

async fn reconcile(work: Work, operator: Arc<Operator>) -> Result<Action, Error> {
    let Operator {
        roles, bindings, ..
    } = &*operator;
    let report = match work {
        Work::Sweep => operator.sweep().await,
        Work::Role(namespace, name) => roles.reconcile(&namespace, &name).await,
        Work::Binding(namespace, name) => bindings.reconcile(&namespace, &name).await,
        Work::Namespace(namespace) => Report::combine([
            operator.label(&namespace).await,
            roles.reconcile_namespace(&namespace).await,
            bindings.reconcile_namespace(&namespace).await,
        ]),
    };
    Ok(report.inspect(common::warn_of_problems)?.action())
}

impl Operator {
    async fn sweep(&self) -> Result<Report> {
        self.tree.gate().ready(Duration::from_secs(30)).await?;
        let mut results = Vec::new();
        for namespace in self.tree.namespaces.list()? {
            results.push(self.label(&namespace.name_any()).await);
        }
        // Roles first, so that no binding grants a Role that is not there yet.
        results.push(self.roles.sweep().await);
        results.push(self.bindings.sweep().await);
        Report::combine(results)
    }

    async fn label(&self, namespace: &str) -> Result<Report> {
        if let Some(patch) = self.tree.label_patch(namespace).await? {
            if !self.dry_run {
                let (options, patch) = (Default::default(), Patch::Merge(patch));
                let write = common::request(
                    "label a namespace",
                    self.namespaces.patch_metadata(namespace, &options, &patch),
                );
                guarded(&self.leadership, write).await??;
            }
            tracing::info!(namespace, dry_run = self.dry_run, "set the tree labels");
        }
        Ok(Report::default())
    }
}
