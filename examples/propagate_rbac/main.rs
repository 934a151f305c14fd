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
use common::Termination;
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    core::v1::Namespace,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    ResourceExt,
    core::{NamespaceScope, PartialObjectMeta},
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Driver, Operator, ReadinessGate, Report, Result, cache::Object, propagation::Propagator,
    write::Writer,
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

struct Context {
    tree: Tree,
    roles: Propagator<Role, Inherit>,
    bindings: Propagator<RoleBinding, Inherit>,
    namespaces: Writer<Namespace>,
    dry_run: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    args.flags.main(OWNER, async |builder, terminated| {
        run(builder.build(), terminated, &args).await
    })
}

async fn run(operator: Operator, terminated: Termination, args: &Args) -> anyhow::Result<()> {
    let flags = &args.flags;
    let tree = Tree::start(&operator);
    let context = Context {
        roles: propagator(&operator, args, &tree),
        // A binding's roleRef cannot change in place.
        bindings: propagator(&operator, args, &tree).recreate(true),
        namespaces: operator.writer(["get", "patch"]),
        dry_run: flags.dry_run,
        tree,
    };

    if flags.print_rbac {
        return flags.print_manifest(&operator, OWNER);
    }
    if flags.once {
        let sweep = async || context.sweep().await;
        return flags
            .run_once(operator, terminated, Duration::ZERO, sweep)
            .await;
    }
    operator.drive(context.driver(), reconcile, Arc::new(context));
    Ok(operator.run_until(terminated).await?)
}

fn propagator<K>(operator: &Operator, args: &Args, tree: &Tree) -> Propagator<K, Inherit>
where
    K: Object<DynamicType = (), Scope: NamespaceScope> + Serialize,
{
    let rule = Inherit {
        tree: tree.clone(),
        dry_run: args.flags.dry_run,
    };
    let propagator = operator
        .propagator::<K, _>(rule)
        .transform(|source| {
            let origin = source.namespace().unwrap_or_default();
            source.labels_mut().insert(INHERITED_FROM.into(), origin);
        })
        .gate(tree.gate());
    if args.adopt {
        propagator.adopt(|object| object.labels().get(INHERITED_FROM).cloned())
    } else {
        propagator
    }
}

async fn reconcile(work: Work, context: Arc<Context>) -> Result<Action> {
    let report = match work {
        Work::Sweep => context.sweep().await?,
        Work::Role(Changed(change)) => context.roles.reconcile_change(&change).await?,
        Work::Binding(Changed(change)) => context.bindings.reconcile_change(&change).await?,
        Work::Namespace(namespace) => Report::combine([
            context.set_tree_labels(&namespace).await,
            context.roles.reconcile_namespace(&namespace).await,
            context.bindings.reconcile_namespace(&namespace).await,
        ])?,
    };
    common::warn_of_problems(&report);
    Ok(report.action())
}

impl Context {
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

        // Only the first sweep needs a trigger, since each sweep's action requeues it.
        Driver::for_keys(stream::iter([Work::Sweep]).chain(stream::pending()))
            .name("copies")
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
            // Different keys can cover the same copies, so they run one at a time. Each call works
            // on several copies at once.
            .concurrency(1)
            // A sweep's duration grows with the number of copies, so it gets no timeout. Each of
            // its requests has a deadline.
            .timeout(Duration::MAX)
            .drain_timeout(common::DRAIN)
    }

    async fn sweep(&self) -> Result<Report> {
        self.tree.gate().ready(Duration::from_secs(30)).await?;
        let mut results = Vec::new();
        // The labels come first, because the rule copies nothing into a namespace that lacks them.
        for namespace in self.tree.namespaces.list()? {
            results.push(self.set_tree_labels(&namespace.name_any()).await);
        }
        // Roles come before bindings, so that no binding grants a Role that is not there yet.
        results.push(self.roles.sweep().await);
        results.push(self.bindings.sweep().await);
        Report::combine(results)
    }

    async fn set_tree_labels(&self, namespace: &str) -> Result<Report> {
        // The caches are trusted only to skip work. A write is based on live reads.
        if !self.tree.labels_look_wrong(namespace)? {
            return Ok(Report::default());
        }
        let Some(observed) = self.namespaces.observe(&ObjectRef::new(namespace)).await? else {
            return Ok(Report::default());
        };
        let Some(patch) = self.tree.label_patch(namespace).await? else {
            return Ok(Report::default());
        };
        let outcome = self.namespaces.patch(observed, patch).await;
        // A sweep returns only one of its errors. Each failure here keeps a namespace from getting
        // its copies, so each is logged.
        outcome
            .inspect_err(|_| tracing::warn!(namespace, "cannot label a namespace"))?
            .into_result()?;
        tracing::info!(namespace, dry_run = self.dry_run, "set the tree labels");
        Ok(Report::default())
    }
}
