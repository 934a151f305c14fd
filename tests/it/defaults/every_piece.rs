//! Every piece that writes, against each fault that lies between features.

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use k8s_openapi::api::events::v1::Event;
use kube_steady::{
    Access,
    children::ChildSet,
    leadership::Leadership,
    pods::PodRef,
    testing::{MemoryTokens, Request},
    tokens::TokenStore,
    write::Cleanup,
};

use super::*;

const PIECES: [&str; 8] = [
    "children",
    "projector",
    "propagator",
    "reaper",
    "writer",
    "status",
    "finalizer",
    "events",
];
const RENEW_DEADLINE: Duration = Duration::from_secs(5);

/// One piece, which is about to make one change.
struct Case {
    piece: &'static str,
    cluster: Cluster<'static>,
    /// Where the propagator's source is.
    origin: Cluster<'static>,
    tokens: Arc<MemoryTokens>,
    faults: Faults,
    operator: Operator,
    before: Value,
}

impl Case {
    async fn new(piece: &'static str, is_dry_run: bool) -> Self {
        let cluster = Cluster::shared().await;
        let origin = cluster.sibling().await;
        service(&cluster, "parent").await;
        cluster.create::<Secret>("existing", json!({})).await;
        origin.create::<Secret>("source", json!({})).await;
        let tokens = Arc::new(MemoryTokens::default());
        tokens.issue(PodRef::new(&cluster.ns, "gone").ok());

        let faults = Faults::new();
        let mut client = cluster.client.clone();
        if is_dry_run {
            let reads = Access::new("*", "*", ["get", "list", "watch"]);
            let account = cluster
                .plane
                .account([reads.clone().within(&cluster.ns), reads.within(&origin.ns)])
                .await;
            client = account.unwrap().client().unwrap();
        }
        let client = faults.client(client);
        let lease = Leadership::builder(client.clone(), &cluster.ns, "lease")
            .renew_deadline(RENEW_DEADLINE)
            .retry_period(Duration::from_millis(500));
        let operator = Operator::builder(client, NAME)
            .namespaces([&cluster.ns, &origin.ns])
            .lease_with(lease)
            .dry_run(is_dry_run)
            .build();
        operator.gate().ready(LONG).await.unwrap();
        let mut case = Self {
            piece,
            cluster,
            origin,
            tokens,
            faults,
            operator,
            before: Value::Null,
        };
        case.before = case.world().await;
        case
    }

    async fn world(&self) -> Value {
        let Self {
            cluster, tokens, ..
        } = self;
        json!([
            cluster.list::<Secret>().await,
            cluster.list::<Service>().await,
            cluster.list::<Event>().await,
            tokens.list().await.unwrap().len()
        ])
    }

    async fn has_changed(&self) -> bool {
        self.world().await != self.before
    }

    /// Makes the piece from the operator, and has it write.
    fn write(&self) -> BoxFuture<'_, Result<Option<Report>>> {
        let Self {
            cluster, operator, ..
        } = self;
        let write = async move {
            let parent = cluster.get::<Service>("parent").await.unwrap();
            let new: Secret = cluster.object("new", json!({"stringData": {"k": "v"}}));
            let report = match self.piece {
                "children" => {
                    operator
                        .children()
                        .kind::<Secret>()
                        .start()
                        .reconcile(&parent, ChildSet::new().with(new))
                        .await?
                }
                "projector" => operator.projector::<Secret>().reconcile(new).await?,
                "propagator" => {
                    operator
                        .propagator::<Secret, _>(Between::new(&self.origin, cluster))
                        .sweep()
                        .await?
                }
                "reaper" => {
                    operator
                        .reaper(self.faults.store(self.tokens.clone()))
                        .grace(Duration::ZERO)
                        .trust_cluster(true)
                        .sweep()
                        .await?
                }
                "finalizer" => {
                    let secret = Arc::new(cluster.get::<Secret>("existing").await.unwrap());
                    operator
                        .finalizer("steady.test/f")
                        .reconcile(
                            &secret,
                            async |_| Ok::<_, Error>(Report::default()),
                            async |_| Ok(Cleanup::Done),
                        )
                        .await?
                }
                "writer" => {
                    return operator
                        .writer(["create"])
                        .create(&new)
                        .await?
                        .into_result()
                        .map(|_| None);
                }
                "status" => {
                    return operator
                        .status()
                        .record(&parent, "Done", &Ok::<_, Error>(Report::default()))
                        .await
                        .map(|()| None);
                }
                _ => {
                    operator.events().normal(&parent, "Done", "").await;
                    return Ok(None);
                }
            };
            Ok(Some(report))
        };
        write.boxed()
    }
}

fn is_the_write(request: &Request) -> bool {
    request.is_write() && request.resource() != "leases"
}

#[tokio::test]
async fn in_a_dry_run_none_writes_or_needs_to_and_each_report_says_what_would_change() {
    join_all(PIECES.map(async |piece| {
        let case = Case::new(piece, true).await;
        if let Some(report) = case.write().await.unwrap() {
            assert!(
                report.is_dry_run() && report.changed() > 0,
                "{piece}: {report}"
            );
        }
        assert_eq!(case.faults.writes(), [], "{piece}");
        assert!(!case.has_changed().await, "{piece}");
    }))
    .await;
}

#[tokio::test]
async fn none_writes_once_the_lease_is_lost() {
    join_all(PIECES.map(async |piece| {
        let case = Case::new(piece, false).await;
        let _cut_off = case
            .faults
            .inject(Fault::Status(500), |it| it.resource() == "leases");
        eventually("the term ends", async || {
            case.operator.gate().readiness().check().is_err()
        })
        .await;
        let kind = case.write().await.err().map(|it| it.kind());
        assert_eq!(
            kind,
            (piece != "events").then_some(ErrorKind::NotLeader),
            "{piece}"
        );
        assert!(!case.has_changed().await, "{piece}");
    }))
    .await;
}

#[tokio::test]
async fn a_write_may_outlast_a_renewal_of_the_lease() {
    // An Event has a timeout of its own, which is shorter.
    join_all(PIECES[..7].iter().map(async |piece| {
        let case = Case::new(piece, false).await;
        let _slow = case.faults.inject_once(
            Fault::Delay(RENEW_DEADLINE + Duration::from_millis(200)),
            is_the_write,
        );
        case.write()
            .await
            .unwrap_or_else(|error| panic!("{piece}: {error}"));
        assert!(case.has_changed().await, "{piece}");
    }))
    .await;
}

#[tokio::test]
async fn none_passes_on_a_refusal_that_quotes_a_secret() {
    let (logs, _capturing) = Logs::capture("kube_steady=trace");
    let cause = r#"Invalid value: "{\"kind\":\"Secret\",\"data\":{\"k\":\"czNjcmV0\"}}": it does not decode"#;
    let refusal = json!({
        "kind": "Status",
        "code": 422,
        "reason": "Invalid",
        "message": format!(r#" "" is invalid: patch: {cause}"#),
        "details": {"causes": [{"field": "patch", "message": cause}]},
    });
    join_all(PIECES.map(async |piece| {
        let case = Case::new(piece, false).await;
        let refused = case
            .faults
            .inject(Fault::respond(422, refusal.to_string()), is_the_write);
        let outcome = case.write().await;
        assert!(
            refused.hits() > 0 && (outcome.is_err() || piece == "events"),
            "{piece}"
        );
        let report = outcome.as_ref().err().and_then(Error::report);
        let said = format!("{outcome:?} {}", json!(report));
        assert!(!said.contains("czNjcmV0"), "{piece}: {said}");
    }))
    .await;
    assert!(!logs.text().contains("czNjcmV0"), "{}", logs.text());
}
