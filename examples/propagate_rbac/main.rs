//! Hierarchical RBAC: copies Roles and RoleBindings into every descendant namespace.

mod annotations;
#[path = "../common/mod.rs"]
mod common;
mod rule;
mod selector;
mod tree;
mod work;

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
    api::{Patch, PatchParams},
    core::{NamespaceScope, PartialObjectMeta},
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
use work::{Changed, Work};

const OWNER: &str = "propagate-rbac";

/// Copies the Roles and RoleBindings of each namespace into all its descendants, and keeps the tree
/// labels of the hierarchical-namespaces controller (HNC).
///
/// A namespace's parent is spec.parent of its HierarchyConfiguration. A cycle, a missing parent or
/// a configuration that has vanished freezes the subtree. OpenShift's and Rancher's own objects are
/// not copied. It finds the cluster as kubectl does.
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
    host.check("hierarchy", tree.gate());
    host.check("roles", operator.roles.cache().clone());
    host.check("rolebindings", operator.bindings.cache().clone());
    let access = [
        operator.roles.required_access(),
        operator.bindings.required_access(),
        vec![Access::to::<Namespace>(["patch"])],
    ];

    match host.begin(access.concat()).await? {
        Mode::Exit => Ok(()),
        Mode::Once => common::once(Duration::ZERO, async || operator.sweep().await).await,
        Mode::Loop => {
            let driver = operator.driver();
            let outcomes = driver.run(reconcile, |_, error, _| error.action(), Arc::new(operator));
            common::drive(outcomes).await
        }
    }
}

fn propagator<K>(host: &Host<'_>, args: &Args, tree: &Tree) -> Propagator<K, Inherit>
where
    K: Object<DynamicType = (), Scope: NamespaceScope> + Serialize,
{
    let cache = Cache::<K>::builder(host.client.clone());
    let rule = Inherit {
        tree: tree.clone(),
        dry_run: args.flags.dry_run,
    };
    let propagator = Propagator::new(cache, OWNER, rule)
        .transform(|source| {
            let origin = source.namespace().unwrap_or_default();
            source.labels_mut().insert(INHERITED_FROM.into(), origin);
        })
        .dry_run(args.flags.dry_run)
        .gate(tree.gate())
        .gate(host.leadership());
    if args.adopt {
        propagator.adopt(|object| object.labels().get(INHERITED_FROM).cloned())
    } else {
        propagator
    }
}

async fn reconcile(work: Work, operator: Arc<Operator>) -> Result<Action, Error> {
    let report = match work {
        Work::Sweep => operator.sweep().await?,
        Work::Role(Changed(change)) => operator.roles.reconcile_change(&change).await?,
        Work::Binding(Changed(change)) => operator.bindings.reconcile_change(&change).await?,
        Work::Namespace(namespace) => Report::combine([
            operator.set_tree_labels(&namespace).await,
            operator.roles.reconcile_namespace(&namespace).await,
            operator.bindings.reconcile_namespace(&namespace).await,
        ])?,
    };
    common::warn_of_problems(&report);
    Ok(report.action())
}

impl Operator {
    /// Says what triggers which work.
    fn driver(&self) -> Driver<Work, Work> {
        let tree = self.tree.clone();
        let on_configuration = move |configuration: &_| {
            let namespaces = tree.touched_by(configuration);
            namespaces.into_iter().map(Work::Namespace)
        };
        let tree = self.tree.clone();
        let on_namespace = move |namespace: &PartialObjectMeta<Namespace>| {
            let namespaces = tree.subtree(&namespace.name_any());
            namespaces.into_iter().map(Work::Namespace)
        };
        let roles = self.roles.cache();
        let bindings = self.bindings.cache();

        // One sweep is enough to trigger, since its action requeues it.
        Driver::for_keys(stream::iter([Work::Sweep]).chain(stream::pending()))
            .watches(&self.tree.configurations, on_configuration)
            .watches(&self.tree.namespaces, on_namespace)
            .trigger(roles.changes().map(|change| Work::Role(Changed(change))))
            .trigger(
                bindings
                    .changes()
                    .map(|change| Work::Binding(Changed(change))),
            )
            .depends_on(roles.clone())
            .depends_on(bindings.clone())
            .gate(self.tree.gate())
            .gate(self.leadership.clone())
            // Keys overlap in the copies that they cover. Each call is concurrent in itself.
            .with_config(Config::default().concurrency(1))
    }

    async fn sweep(&self) -> Result<Report> {
        self.tree.gate().ready(Duration::from_secs(30)).await?;
        let mut results = Vec::new();
        // The labels come first, because the rule lets nothing into a namespace without them.
        for namespace in self.tree.namespaces.list()? {
            results.push(self.set_tree_labels(&namespace.name_any()).await);
        }
        // Roles come before bindings, so that no binding grants a Role that is not there yet.
        results.push(self.roles.sweep().await);
        results.push(self.bindings.sweep().await);
        Report::combine(results)
    }

    async fn set_tree_labels(&self, namespace: &str) -> Result<Report> {
        let Some(patch) = self.tree.label_patch(namespace).await? else {
            return Ok(Report::default());
        };
        if !self.dry_run {
            let options = PatchParams::default();
            let patch = Patch::Merge(patch);
            let write = self.namespaces.patch_metadata(namespace, &options, &patch);
            guarded(
                &self.leadership,
                common::request("label a namespace", write),
            )
            .await??;
        }
        tracing::info!(namespace, dry_run = self.dry_run, "set the tree labels");
        Ok(Report::default())
    }
}
