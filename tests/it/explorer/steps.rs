//! Steps of YAML, judged with no invariant.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use kube_steady::testing::{Disruption, Explorer, Steps};
use parking_lot::Mutex;
use serde_json::json;
use support::cluster::{crd, plane_for_steps};

use super::pool::{Flaw, pool, scaling};

/// A run that ends in a wrong state waits this long for the operator to mend it.
const PATIENCE: Duration = Duration::from_secs(7);

const CONFIG_MAP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";

#[tokio::test]
async fn a_sound_operator_passes_every_schedule() {
    let steps = scaling(Flaw::None, &[1, 0]).await;
    let steps = steps.apply(pool(1)).delete(pool(1));
    let lines = Arc::new(Mutex::new(Vec::new()));
    let shown = lines.clone();
    let explorer = Explorer::new(steps).progress(move |line| shown.lock().push(line.to_owned()));
    explorer.run().await.unwrap();

    let lines = lines.lock().join("\n");
    for id in [
        "Lag at watch pools in steps 2 to 4 after event 1",
        "Coalesce at watch pools in steps 2 to 3",
        "Crash at create pods #1 in step 1",
        "CrashAfter at delete pods web-* #1 in step 2",
        "LostReply at patch pools/status web #1 in step 3",
        "ServerError at watch pods #1 in step 1",
        "Forbidden at create pods #1 in step 1",
        "Hang at list pools #1 in step 1",
    ] {
        assert!(
            lines.contains(&format!("] passed: {id}\n")),
            "{id}\n{lines}"
        );
    }
    assert!(!lines.contains("leases"), "{lines}");
    assert!(!lines.contains("events"), "{lines}");
}

#[tokio::test]
async fn it_finds_duplicates_that_were_cleaned_up() {
    let steps = scaling(Flaw::CountsCachedPods, &[1, 2]).await;
    let explorer = Explorer::new(steps).replay("Lag at watch pods in steps 1 to 2");
    let found = explorer.run().await.unwrap_err();
    let expected = "more creates or deletes than in a clean run, by step 2 (- clean, + this run):
    pods web-* in $NAMESPACE
  -   created: ";
    assert!(found.problem().contains(expected), "{found}");
}

#[tokio::test]
async fn it_finds_a_needless_delete_that_leaves_the_counts_as_they_were() {
    let steps = scaling(Flaw::TrustsCachedPool, &[2, 1, 2]).await;
    let explorer = Explorer::new(steps).disruptions([Disruption::Lag]);
    let found = explorer.run().await.unwrap_err();
    let expected = "deleted, then made again as it was, by step 3 (- clean, + this run):
    pods web-* in $NAMESPACE
  -   made again: 0
  +   made again: 1";
    assert_eq!(found.problem(), expected);

    let again = explorer.replay(found.id().unwrap()).run().await;
    assert_eq!(again.unwrap_err().problem(), expected);
}

#[tokio::test]
async fn it_finds_a_state_that_depends_on_seeing_every_change_unless_that_is_ignored() {
    let explorer = async || {
        let steps = scaling(Flaw::RemembersPeak, &[0, 2, 1]).await;
        Explorer::new(steps).replay("Coalesce at watch pools in steps 2 to 3")
    };
    let found = explorer().await.patience(PATIENCE).run().await.unwrap_err();
    let expected = "the state after step 3 is not that of a clean run (- clean, + this run):
    pools web in $NAMESPACE
  -   status.peak: 2
  +   status.peak: 1";
    assert_eq!(found.problem(), expected);

    explorer().await.ignore("status.peak").run().await.unwrap();
}

#[tokio::test]
async fn it_finds_an_operator_that_never_stops_writing() {
    let steps = scaling(Flaw::CountsPasses, &[0]).await;
    let explorer = Explorer::new(steps).patience(Duration::from_secs(1));
    let found = explorer.run().await.unwrap_err();
    assert_eq!(found.id(), None);
    assert!(found.problem().contains("never stops writing"), "{found}");
    assert!(found.problem().contains("+   status.passes: "), "{found}");
}

#[tokio::test]
async fn it_lists_every_failure_but_those_that_are_accepted() {
    const BEFORE: &str = "Crash at create pods #1 in step 1";
    const AFTER: &str = "CrashAfter at patch pools/status web #1 in step 1";
    const HARMLESS: &str = "CrashAfter at create pods #1 in step 1";
    let explorer = async || {
        Explorer::new(scaling(Flaw::WritesStatusFirst, &[1]).await)
            .disruptions([Disruption::Crash, Disruption::CrashAfter])
            .patience(PATIENCE)
    };
    let found = explorer().await.keep_going().run().await.unwrap_err();
    let ids: Vec<_> = found.all().map(|it| it.id().unwrap()).collect();
    assert_eq!(ids, [BEFORE, AFTER]);
    assert!(found.to_string().contains(AFTER), "{found}");
    assert!(
        found.problem().ends_with("\n  - pods web-* in $NAMESPACE"),
        "{found}"
    );

    let lenient = explorer().await.accept(BEFORE, "one").accept(AFTER, "two");
    let explored = lenient.accept(HARMLESS, "three").run().await.unwrap();
    let expected = format!(
        "2 schedules over 2 requests passed; in 0 more the request never came
  failed, and is accepted: {BEFORE} (one)
  failed, and is accepted: {AFTER} (two)
  is accepted, but did not fail: {HARMLESS}
  no pod ran, so harm to pods was not checked: use ControlPlane::start_with_nodes"
    );
    assert_eq!(explored.to_string(), expected);
}

#[tokio::test]
async fn a_sample_keeps_to_its_budget_and_plays_both_faults_of_a_pair() {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let shown = lines.clone();
    Explorer::new(scaling(Flaw::None, &[1, 2]).await)
        .sample(6, 1)
        .progress(move |line| shown.lock().push(line.to_owned()))
        .run()
        .await
        .unwrap();
    let lines = lines.lock().clone();
    assert_eq!(lines.len(), 6, "{lines:?}");
    let pairs = lines.iter().filter(|line| line.contains(" + "));
    assert_eq!(pairs.count(), 3, "{lines:?}");

    // The second create is the restarted operator's, so only the first crash leads to it.
    let pair = "Crash at create pods #1 in step 1 + CrashAfter at create pods #2 in step 1";
    let explorer = Explorer::new(scaling(Flaw::None, &[1]).await).replay(pair);
    assert_eq!(explorer.run().await.unwrap().schedules(), 1);
}

#[tokio::test]
async fn an_invariant_sees_each_write_that_changed_something() {
    let steps = scaling(Flaw::None, &[1]).await.delete(pool(1));
    let explorer = Explorer::new(steps).invariant(|history| {
        let (leases, others): (Vec<_>, Vec<_>) =
            history.iter().partition(|it| it.resource() == "leases");
        assert_eq!(leases.len(), 1, "a renewal leaves no record");
        let mut lines = Vec::new();
        for write in others {
            let author = if write.by_operator() { "it" } else { "we" };
            let replicas = &write.object()["status"]["replicas"];
            let what = format!("{} {}", write.verb(), write.resource());
            lines.push(format!("{}: {author} {what} {replicas}", write.step()));
        }
        Err(lines.join("\n"))
    });
    let expected = "1: we create pools null
1: it create pods null
1: it update pools 1
2: we delete pools 1";
    assert_eq!(explorer.run().await.unwrap_err().problem(), expected);
}

#[tokio::test]
async fn a_deleted_claim_goes_on_a_control_plane_with_no_nodes() {
    const CLAIM: &str = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}";
    let plane = plane_for_steps().await;
    let steps = Steps::new(plane, async |_, _| std::future::pending().await);
    let explorer =
        Explorer::new(steps.apply(CLAIM).delete(CLAIM).apply(CLAIM)).invariant(|history| {
            let writes = history.iter().map(|it| format!("{} ", it.verb()));
            Err(writes.collect())
        });
    let found = explorer.run().await.unwrap_err();
    assert_eq!(found.problem(), "create delete create ");
}

#[tokio::test]
async fn a_longer_quiet_waits_for_a_late_write() {
    async fn operator(client: Client, _: String) {
        // The operator waits out a grace period that is longer than the default quiet.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        let late = serde_json::from_value(json!({"metadata": {"name": "late"}})).unwrap();
        let secrets = Api::<Secret>::default_namespaced(client);
        secrets.create(&Default::default(), &late).await.unwrap();
        std::future::pending().await
    }
    let plane = plane_for_steps().await;
    let explorer = Explorer::new(Steps::new(plane, operator).apply(CONFIG_MAP))
        .quiet(Duration::from_secs(8))
        .invariant(|history| {
            // The invariant always fails, so that its message can show what the operator wrote.
            let own = history.iter().filter(|it| it.by_operator());
            Err(own.map(|it| it.resource()).collect())
        });
    assert_eq!(explorer.run().await.unwrap_err().problem(), "secrets");
}

#[tokio::test]
async fn made_up_names_and_values_are_masked_and_a_secret_is_never_shown() {
    /// Makes a Secret with a random name and password, and fills in the rest only the first time.
    async fn operator(client: Client, _: String) {
        let secrets = Api::<Secret>::default_namespaced(client);
        if !secrets
            .list(&Default::default())
            .await
            .unwrap()
            .items
            .is_empty()
        {
            return;
        }
        let name = support::unique("login");
        let data = json!({"password": support::unique("random"), "token": "hunter1"});
        let secret = json!({"metadata": {"name": name}, "stringData": data});
        let secret = serde_json::from_value(secret).unwrap();
        secrets.create(&Default::default(), &secret).await.unwrap();
        let patch = Patch::Merge(json!({"stringData": {"token": "hunter2"}}));
        secrets
            .patch(&name, &Default::default(), &patch)
            .await
            .unwrap();
    }
    let steps = Steps::new(plane_for_steps().await, operator).apply(CONFIG_MAP);
    let explorer = Explorer::new(steps).disruptions([Disruption::Crash]);
    let found = explorer.patience(PATIENCE).run().await.unwrap_err();
    assert_eq!(
        found.id().unwrap(),
        "Crash at patch secrets login-* #1 in step 1"
    );
    let expected = "the state after step 1 is not that of a clean run (- clean, + this run):
    secrets login-* in $NAMESPACE
  -   data.token: <hidden>
  +   data.token: <hidden>";
    assert_eq!(found.problem(), expected);
    // This is how both values begin in base64.
    assert!(!found.to_string().contains("aHVudGVy"), "{found}");
}

#[tokio::test]
async fn it_finds_an_object_that_was_never_replaced() {
    /// Replaces a Secret after it has noted that it did.
    async fn operator(client: Client, _: String) {
        let maps = Api::<ConfigMap>::default_namespaced(client.clone());
        if maps.get("a").await.unwrap().data.is_some() {
            return;
        }
        let note = Patch::Merge(json!({"data": {"replaced": "yes"}}));
        maps.patch("a", &Default::default(), &note).await.unwrap();
        let secrets = Api::<Secret>::default_namespaced(client);
        secrets.delete("b", &Default::default()).await.unwrap();
        let secret = serde_json::from_value(json!({"metadata": {"name": "b"}})).unwrap();
        secrets.create(&Default::default(), &secret).await.unwrap();
    }
    let yaml =
        format!("{CONFIG_MAP}\n---\n{{apiVersion: v1, kind: Secret, metadata: {{name: b}}}}");
    let steps = Steps::new(plane_for_steps().await, operator).apply(yaml);
    let explorer = Explorer::new(steps).replay("Crash at delete secrets b #1 in step 1");
    let found = explorer.patience(PATIENCE).run().await.unwrap_err();
    let expected = "fewer creates than in a clean run, by step 1 (- clean, + this run):
    secrets b in $NAMESPACE
  -   created: 2
  +   created: 1";
    assert_eq!(found.problem(), expected);
}

#[tokio::test]
async fn a_cluster_scoped_parent_may_have_children_in_several_namespaces() {
    /// Gives each Tenant of the whole cluster a ConfigMap in each namespace that it lists.
    async fn operator(client: Client, _: String) {
        let kind = GroupVersionKind::gvk("steps.example.com", "v1", "Tenant");
        let kind = ApiResource::from_gvk(&kind);
        let tenants = Api::<DynamicObject>::all_with(client.clone(), &kind);
        let mut tenants = pin!(watcher(tenants, Default::default()).applied_objects());
        while let Some(Ok(tenant)) = tenants.next().await {
            for namespace in tenant.data["spec"]["namespaces"].as_array().unwrap() {
                let api = Api::<ConfigMap>::namespaced(client.clone(), namespace.as_str().unwrap());
                let owner = tenant.controller_owner_ref(&kind);
                let metadata = json!({"name": tenant.name_any(), "ownerReferences": [owner]});
                let child = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
                let params = PatchParams::apply("tenants");
                let patch = Patch::Apply(child);
                api.patch(&tenant.name_any(), &params, &patch)
                    .await
                    .unwrap();
            }
        }
    }
    let plane = plane_for_steps().await;
    let definition = crd("steps.example.com", "v1", "Tenant").replace("Namespaced", "Cluster");
    plane.apply(&definition).await.unwrap();
    let yaml = "
{apiVersion: v1, kind: Namespace, metadata: {name: $NAMESPACE-b}}
---
apiVersion: steps.example.com/v1
kind: Tenant
metadata: {name: shop, finalizers: [example.com/held]}
spec: {namespaces: [$NAMESPACE, $NAMESPACE-b]}";
    let explorer = Explorer::new(Steps::new(plane, operator).apply(yaml))
        .disruptions([Disruption::Crash])
        .invariant(|history| {
            // A Tenant that an earlier run had left behind would be updated, and not created.
            let creates = history.iter().filter(|write| write.verb() == "create");
            let created: Vec<_> = creates.map(|write| write.resource()).collect();
            let expected = ["namespaces", "tenants", "configmaps", "configmaps"];
            super::require(created == expected, &created.join(", "))
        });
    assert_eq!(explorer.run().await.unwrap().schedules(), 2);
}

#[tokio::test]
async fn a_write_that_changes_nothing_gets_faults_only_the_first_time_in_a_step() {
    async fn operator(client: Client, _: String) {
        let maps = Api::<ConfigMap>::default_namespaced(client);
        for value in ["a", "a", "a", "a", "b", "b"] {
            let patch = Patch::Merge(json!({"data": {"key": value}}));
            while maps.patch("a", &Default::default(), &patch).await.is_err() {}
        }
        std::future::pending().await
    }
    let lines = Arc::new(Mutex::new(Vec::new()));
    let shown = lines.clone();
    let steps = Steps::new(plane_for_steps().await, operator).apply(CONFIG_MAP);
    let explorer = Explorer::new(steps).disruptions([Disruption::ServerError]);
    explorer
        .progress(move |line| shown.lock().push(line.to_owned()))
        .run()
        .await
        .unwrap();
    let expected = [(1, 1), (2, 2), (3, 5)].map(|(line, write)| {
        format!("[{line}/3] passed: ServerError at patch configmaps a #{write} in step 1")
    });
    assert_eq!(*lines.lock(), expected);
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let plane = plane_for_steps().await;
    let steps = || Steps::new(plane, async |_, _| {});
    let with = |yaml: &str| Explorer::new(steps().apply(yaml));
    for (explorer, cause) in [
        (Explorer::new(steps()), "there are no steps"),
        (with(""), "step 1 failed: it has no objects"),
        (with("{a: ["), "step 1 failed: invalid YAML"),
        (with("{apiVersion: v1, kind: Pod}"), "no metadata.name"),
        (
            with("{apiVersion: v1, kind: Pud}"),
            "does not serve the kind",
        ),
        (with(CONFIG_MAP).accept("Crash", "why"), "is not the id"),
        (with(CONFIG_MAP).accept("Hang at x #1", " "), "no reason"),
    ] {
        let found = explorer.run().await.unwrap_err();
        assert!(
            found.problem().contains(cause) && found.is_setup_error(),
            "{found}"
        );
    }
}

#[tokio::test]
async fn a_program_that_cannot_be_explored_is_refused_with_its_cause() {
    for (program, arguments, cause) in [
        ("./absent", &[][..], "cannot run ./absent"),
        (
            "sh",
            &["-c", "echo bad flag in $0; exit 3", "$NAMESPACE"],
            "bad flag in test-",
        ),
        ("true", &[], "without sending a request"),
        ("sleep", &["100"], "sent no request"),
    ] {
        let mut command = std::process::Command::new(program);
        command.args(arguments);
        let steps = Steps::command(plane_for_steps().await, command).apply(CONFIG_MAP);
        let found = Explorer::new(steps)
            .patience(PATIENCE)
            .run()
            .await
            .unwrap_err();
        assert!(
            found.problem().contains(cause) && found.is_setup_error(),
            "{found}"
        );
    }
}

#[tokio::test]
async fn an_operator_on_a_driver_is_asked_whether_it_is_done_unless_it_has_other_tasks() {
    /// With `has_task`, a task that the driver does not know writes a Secret well after the driver is done.
    async fn operator(client: Client, namespace: String, has_task: bool) {
        let secrets = Api::<Secret>::default_namespaced(client.clone());
        let late = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let secret = serde_json::from_value(json!({"metadata": {"name": "late"}})).unwrap();
            if has_task {
                drop(secrets.create(&Default::default(), &secret).await);
            }
        };
        tokio::join!(support::accounts::steady(client, namespace), late);
    }
    for (has_task, quiet) in [(false, 15), (true, 4)] {
        let quiet = Duration::from_secs(quiet);
        let ends = Arc::new(Mutex::new(Vec::new()));
        let noted = ends.clone();
        let operator = async move |client, namespace| operator(client, namespace, has_task).await;
        let steps = Steps::new(plane_for_steps().await, operator).apply(CONFIG_MAP);
        let explorer = Explorer::new(steps).quiet(quiet).invariant(move |_| {
            noted.lock().push(std::time::Instant::now());
            Ok(())
        });
        // If the second clean run had not waited for the task, it would be unlike the first.
        explorer
            .replay("ServerError at list secrets #1 in step 1")
            .run()
            .await
            .unwrap();
        let ends = ends.lock();
        assert_eq!(ends[1] - ends[0] >= quiet, has_task);
    }
}
