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

    fn example(&self, version: Version) -> Example {
        match version {
            Version::Released => self.released.clone(),
            Version::Current => self.current.clone(),
        }
    }

    /// Applies the manifest that a version prints. Each host's manifest gets a name of its own, because the old
    /// version is still running.
    pub async fn grant(&self, version: Version, host: &str) {
        let subject = self
            .account
            .user()
            .replace("system:serviceaccount:default:", "default/");
        let print = self
            .example(version)
            .args(&["--print-rbac", "--service-account", &subject]);
        let manifest = print.output().await.expect_code(0).stdout;
        let name = format!("default-{}", subject.trim_start_matches("default/"));
        kubectl_apply(
            self.ops.kubeconfig(),
            &manifest.replace(&name, &format!("{name}-{host}")),
        )
        .await;
    }

    /// Starts a replica as a rolling update does: `old` is stopped once the new one is ready.
    pub async fn replace(&self, old: Option<Replica>, version: Version, host: &str) -> Replica {
        self.grant(version, host).await;
        let new = self.start(version, host);
        eventually(&format!("{} is ready", self.name), async || {
            new.is_ready().await
        })
        .await;
        self.hand_over(old, host).await;
        new
    }

    /// Replaces `old` with the current version, which gets only the Roles that the release prints.
    pub async fn replace_without_new_roles(&self, old: Option<Replica>, host: &str) -> Replica {
        self.grant(Version::Released, "released").await;
        let new = self.start(Version::Current, host);
        let what = format!("{} is ready, or says what to grant", self.name);
        eventually(&what, async || {
            new.has_asked_for_a_role() || new.is_ready().await
        })
        .await;
        if new.has_asked_for_a_role() {
            println!(
                "Under the release's Roles, {} says what to grant.",
                self.name
            );
        }
        self.hand_over(old, host).await;
        new
    }

    fn start(&self, version: Version, host: &str) -> Replica {
        let process = self.example(version).var("HOSTNAME", host).spawn();
        Replica { process }
    }

    async fn hand_over(&self, old: Option<Replica>, host: &str) {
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
    pub async fn is_ready(&self) -> bool {
        let url = format!("{}/readyz", self.process.probes().await);
        Http::new()
            .get(&url)
            .await
            .is_some_and(|(code, _)| code == 200)
    }

    /// Each 403, and each warning of preflight, is logged with a Role.
    fn has_asked_for_a_role(&self) -> bool {
        self.process.0.log().contains("verbs:")
    }

    /// Ends the replica with SIGTERM, and fails if it has ever lacked a permission.
    async fn stop(self) {
        self.process.terminate().await;
        assert!(!self.has_asked_for_a_role(), "it has lacked a permission");
    }
}
