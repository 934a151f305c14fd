//! The example `app_operator` beside the same operator on a stock `Controller`.

use kube::Api;
use kube_steady::testing::ControlPlane;
use serde_json::json;
use support::{
    Cluster,
    apps::{self, App},
    each, eventually,
};

use crate::{
    fixture::Size,
    meter::{Reading, Table},
    subject::Subject,
};

pub const OURS: &str = "`app_operator`";
const STOCK: &str = "Stock";

const APPS_IN_A_NAMESPACE: usize = 10;

/// What one operator did with one number of Apps.
struct Run {
    row: String,
    create: Reading,
    restart: Reading,
    edit: Reading,
}

pub async fn compare(size: Size) {
    println!("The whole operator runs one round, since each needs a control plane of its own.");
    let many = size.pods() / 10;
    let few = many / 10;
    let runs = [
        measure(OURS, few).await,
        measure(STOCK, few).await,
        measure(OURS, many).await,
        measure(STOCK, many).await,
    ];
    print(&runs, "Creating the Apps", |run| &run.create);
    print(&runs, "Restarting with the Apps in place", |run| {
        &run.restart
    });
    print(&runs, "Editing one config key", |run| &run.edit);

    let [ours_few, stock_few, ours_many, stock_many] = &runs;
    for (ours, stock) in [(ours_few, stock_few), (ours_many, stock_many)] {
        assert!(ours.create["writes"] < stock.create["writes"]);
        assert_eq!(ours.restart["writes"], 0.0);
        assert_eq!(ours.restart["gets"], 0.0);
        assert_eq!(ours.edit["writes"], 2.0);
        assert_eq!(ours.edit["status writes"], 1.0);
        assert!(ours.edit["gets"] <= 2.0);
    }
}

fn print(runs: &[Run; 4], title: &str, reading: fn(&Run) -> &Reading) {
    let mut table = Table::default();
    for run in runs {
        table.add(&run.row, reading(run).clone());
    }
    let columns = [
        ("Writes", "writes", 1.0),
        ("Of them, status", "status writes", 1.0),
        ("GETs", "gets", 1.0),
        ("Lists", "lists", 1.0),
        ("CPU s", "cpu", 1.0),
        ("Wall s", "wall", 1.0),
        ("Peak MiB", "peak", 1.0),
    ];
    table.print(title, &columns);
    for figure in ["cpu", "wall", "peak"] {
        table.print_ratio(figure, &runs[2].row, &runs[0].row);
    }
}

async fn measure(operator: &str, count: usize) -> Run {
    let row = format!("{operator}, {count} Apps");
    eprintln!("operator: {row}");
    // Both operators watch the whole cluster, so each run needs an empty one.
    let plane = ControlPlane::start().await.unwrap();
    apps::install(&plane).await;
    let first = Cluster::on(&plane).await;
    let teams = each(0..count.div_ceil(APPS_IN_A_NAMESPACE), |_| first.sibling()).await;
    let all = Api::<App>::all(first.client.clone());
    let setup = json!({"kubeconfig": plane.kubeconfig()});
    let start = format!("start {operator}");

    let mut subject = Subject::start("operator", &setup);
    subject.ask(&start).await;
    subject.ask("rest").await;
    subject.ask("reset").await;
    let create_app = |n: usize| create_app(&teams[n / APPS_IN_A_NAMESPACE], n);
    each(0..count, create_app).await;
    let create = when_reconciled(&mut subject, &all).await;
    drop(subject);

    let mut subject = Subject::start("operator", &setup);
    subject.ask(&start).await;
    let restart = subject.ask("rest").await;

    subject.ask("reset").await;
    let patch = json!({"spec": {"config": {"LOG_LEVEL": "debug"}}});
    teams[0].patch::<App>("app-0", patch).await;
    let is_edited = async || teams[0].data("app-0").await["LOG_LEVEL"] == "debug";
    eventually("the ConfigMap has the edit", is_edited).await;
    let edit = when_reconciled(&mut subject, &all).await;
    Run {
        row,
        create,
        restart,
        edit,
    }
}

/// An App with a child of each kind.
async fn create_app(team: &Cluster<'_>, n: usize) {
    let spec = json!({
        "image": format!("registry.example.test/app-{n}:1.2.3"),
        "replicas": 2,
        "port": 8080,
        "config": {"LOG_LEVEL": "info", "DATABASE": format!("db-{n}")},
        "workers": 1,
    });
    let name = format!("app-{n}");
    team.create::<App>(&name, json!({"spec": spec})).await;
}

/// The subject's reading, once it rests and every App says that it is reconciled.
async fn when_reconciled(subject: &mut Subject, all: &Api<App>) -> Reading {
    // A retry that is backing off looks like rest too, for up to 30 s.
    for _ in 0..30 {
        let reading = subject.ask("rest").await;
        let apps = all.list(&Default::default()).await.unwrap();
        if apps.iter().all(is_reconciled) {
            return reading;
        }
    }
    panic!("the operator rests, and some Apps are not reconciled");
}

fn is_reconciled(app: &App) -> bool {
    let mut conditions = app.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|it| it.status == "True" && it.observed_generation == app.metadata.generation)
}
