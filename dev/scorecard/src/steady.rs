//! The operators on this crate, and the plumbing that they share.
//!
//! Each is a port of its stock version. It declares its children where that one writes them one by
//! one, and keeps whatever that one decides for itself.

pub mod carried_over;
pub mod prevented;

use std::{future::pending, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kube::{Client, runtime::reflector::ObjectRef};
use kube_steady::{
    Driver, Operator, Report, Result,
    children::{Child, ChildSet, Children, Kind},
    write::Writer,
};
use serde_json::Value;
use support::cluster;

use crate::database::Database;

/// One reconcile's parent, as cached, and what it works with.
struct Pass {
    tools: Arc<Tools>,
    database: Arc<Database>,
}

struct Tools {
    client: Client,
    children: Children<Database>,
}

/// Runs an operator whose parent has children of these kinds.
fn run<F>(
    client: Client,
    kinds: impl IntoIterator<Item = Kind>,
    reconcile: fn(Pass) -> F,
) -> BoxFuture<'static, ()>
where
    F: Future<Output = Result<Report>> + Send + 'static,
{
    let namespace = client.default_namespace().to_owned();
    let operator = Operator::builder(client, "scorecard")
        .namespaces([namespace])
        .build();
    let mut children = operator.children();
    for kind in kinds {
        children = children.kind_with(kind);
    }
    let tools = Tools {
        client: operator.client(),
        children: children.start(),
    };
    let driver = Driver::new(&operator.cache::<Database>().start()).children(&tools.children);
    let reconcile = move |database, tools| async move {
        let report = reconcile(Pass { tools, database }).await?;
        Ok::<_, kube_steady::Error>(report.action())
    };
    operator.drive(driver, reconcile, Arc::new(tools));
    operator.run_until(pending()).map(Result::unwrap).boxed()
}

impl Pass {
    /// Makes these the parent's children, and prunes the rest.
    async fn own(&self, children: impl IntoIterator<Item = Child>) -> Result<Report> {
        let desired = ChildSet::new().with_all(children);
        self.tools.children.reconcile(&self.database, desired).await
    }

    fn writer<K: cluster::Kind + Send + Sync + 'static>(&self) -> Writer<K> {
        Writer::new(self.tools.client.clone())
    }

    fn reference<K: cluster::Kind>(&self, name: &str) -> ObjectRef<K> {
        ObjectRef::new(name).within(self.tools.client.default_namespace())
    }

    /// Deletes an object, unless it is gone.
    async fn remove<K: cluster::Kind + Send + Sync + 'static>(&self, name: &str) -> Result<()> {
        let writer = self.writer::<K>();
        if let Some(observed) = writer.observe(&self.reference(name)).await? {
            writer.delete(observed).await?.into_result()?;
        }
        Ok(())
    }
}

fn child<K: cluster::Kind + 'static>(json: Value) -> Child {
    let object: K = serde_json::from_value(json).expect("the child is of this kind");
    object.into()
}
