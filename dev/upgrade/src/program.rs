//! One example in both versions, each with the permissions that it prints.

use k8s_openapi::api::coordination::v1::Lease;
use kube_steady::testing::Account;
use support::{
    Cluster,
    consul::ROOT,
    eventually,
    net::Http,
    programs::{Example, Running, kubectl_apply},
};

#[derive(Clone, Copy, Debug)]
pub enum Version {
    Released,
    Current,
}

pub struct Program<'a> {
    pub name: &'static str,
    released: Example,
    current: Example,
    /// The namespace of its Lease.
    ops: Cluster<'a>,
    lease: String,
    account: Account,
}

impl<'a> Program<'a> {
    /// `consul` is the agent's address.
    pub async fn install(
        name: &'static str,
        args: &[&str],
        ops: &Cluster<'a>,
        consul: &str,
    ) -> Self {
        let lease = name.replace('_', "-");
        let account = ops.plane.account([]).await.unwrap();
        let command = |program: &str| {
            Example::new(program)
                .kubeconfig(account.kubeconfig())
                .var("CONSUL_HTTP_ADDR", consul)
                .var("CONSUL_HTTP_TOKEN", ROOT)
                .args(args)
                .args(&["--lease", &format!("{}/{lease}", ops.ns)])
                .args(&["--probes", "127.0.0.1:0"])
        };
        let released = command(&format!("released_{name}"));
        let current = command(name);

        Self {
            name,
            released,
            current,
            ops: ops.clone(),
            lease,
            account,
        }
    }

    /// Starts a replica as a rolling update does: `old` is stopped once the new one is ready.
    pub async fn replace(&self, old: Option<Replica>, version: Version, host: &str) -> Replica {
        let example = match version {
            Version::Released => &self.released,
            Version::Current => &self.current,
        };
        // The upgrade step is to apply the manifest that the new version prints. It gets a name of its own, because
        // the old version is still running.
        let subject = self
            .account
            .user()
            .replace("system:serviceaccount:default:", "default/");
        let print = example
            .clone()
            .args(&["--print-rbac", "--service-account", &subject]);
        let manifest = print.output().await.expect_code(0).stdout;
        let name = format!("default-{}", subject.trim_start_matches("default/"));
        kubectl_apply(
            self.ops.kubeconfig(),
            &manifest.replace(&name, &format!("{name}-{host}")),
        )
        .await;

        let process = example.clone().var("HOSTNAME", host).spawn();
        let url = format!("{}/readyz?verbose", process.probes().await);
        let ready = async || Http::new().get(&url).await.filter(|(code, _)| *code == 200);
        eventually(&format!("{} is ready", self.name), async || {
            ready().await.is_some()
        })
        .await;

        if let Some(old) = old {
            assert!(
                !self.is_led_by(host).await,
                "{} took a Lease that was held",
                self.name
            );
            old.stop().await;
        }
        eventually(&format!("{} leads", self.name), async || {
            self.is_led_by(host).await
        })
        .await;
        Replica { process }
    }

    async fn is_led_by(&self, host: &str) -> bool {
        let lease = self.ops.get::<Lease>(&self.lease).await;
        let holder = lease.and_then(|it| it.spec?.holder_identity);
        holder.is_some_and(|it| it.starts_with(host))
    }
}

pub struct Replica {
    process: Running,
}

impl Replica {
    /// Ends it with SIGTERM, and fails if it has ever missed a right.
    pub async fn stop(self) {
        self.process.terminate().await;
        // Each refusal, and each warning of preflight, comes with a Role.
        assert!(
            !self.process.0.log().contains("verbs:"),
            "it has missed a right"
        );
    }
}
