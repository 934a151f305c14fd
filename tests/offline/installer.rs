//! `scripts/install-servers` on a machine with no working conda or apt, against a local copy of the
//! makers' layout.
#![cfg(target_os = "linux")]

use std::{fs, os::unix::fs::symlink, path::Path, process::Output};

use kube_steady::testing::Sandbox;
use support::{
    net::{Server, file_server},
    soon,
};

/// Shell functions that write programs which only print their name, or their version of etcd.
const FAKES: &str = r#"
fake() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
program() { fake "$1" "echo ${1##*/}"; }
etcd() { fake "$1/etcd" "echo etcd Version: $2"; }
"#;

const RELEASES: &str = r#"
os=$(uname -s | tr A-Z a-z); arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
mkdir -p KUBERNETES/v1.34.3/bin/$os/$arch ETCD/v3.5.21 CONSUL/1.7.3 VAULT/2.0.1
(cd KUBERNETES/v1.34.3/bin/$os/$arch; for it in kubectl kube-apiserver; do program $it; sha256sum $it | cut -c1-64 | tr -d '\n' > $it.sha256; done)
cp -r KUBERNETES/v1.34.3 KUBERNETES/v1.30.3
(cd KUBERNETES/v1.30.3/bin/$os/$arch; echo 'echo 1.30.3' >> kube-apiserver; sha256sum kube-apiserver > kube-apiserver.sha256)
(cd ETCD/v3.5.21; it=etcd-v3.5.21-$os-$arch; etcd $it 3.5.21; tar -czf $it.tar.gz $it; sha256sum $it/etcd $it.tar.gz > SHA256SUMS)
hashicorp() { it=$1_$2_${os}_$arch.zip; program $1; python3 -m zipfile -c $it $1; sha256sum $1 $it > $1_$2_SHA256SUMS; }
(cd CONSUL/1.7.3; hashicorp consul 1.7.3)
(cd VAULT/2.0.1; hashicorp vault 2.0.1)
"#;

const TOOLS: &str = "bash env awk cut tr uname mkdir mktemp rm mv cp chmod ln date find tar gzip \
                     curl sha256sum unzip";

const OWN_FOLDER: &str = ".cache/kube-steady/bin";

async fn sh(folder: &Path, script: &str) -> Output {
    let mut command = tokio::process::Command::new("/bin/sh");
    command.args(["-ec", &format!("{FAKES}{script}")]);
    soon(command.current_dir(folder).output()).await.unwrap()
}

/// Runs a script that must succeed, and returns what it printed.
async fn run(folder: &Path, script: &str) -> String {
    let output = sh(folder, script).await;
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A home folder with a `PATH` of its own, and a server with the makers' releases.
struct Machine {
    home: Sandbox,
    releases: Sandbox,
    server: Server,
}

impl Machine {
    async fn new() -> Self {
        let (home, releases) = (Sandbox::new().unwrap(), Sandbox::new().unwrap());
        run(releases.path(), RELEASES).await;
        let path = home.path().join("path");
        fs::create_dir(&path).unwrap();
        for tool in TOOLS.split(' ') {
            symlink(Sandbox::program(tool).unwrap(), path.join(tool)).unwrap();
        }
        let server = file_server(releases.path().into()).await;
        Self {
            home,
            releases,
            server,
        }
    }

    async fn run(&self, script: &str) -> String {
        run(self.home.path(), script).await
    }

    async fn on_the_server(&self, script: &str) {
        run(self.releases.path(), script).await;
    }

    /// The start of a command that sees only this machine.
    fn env(&self) -> String {
        let mirrors = ["KUBERNETES", "ETCD", "CONSUL", "VAULT"]
            .map(|it| format!("{it}_RELEASES=http://{}/{it}", self.server.address));
        let folders = "HOME=$PWD PATH=$PWD/path KUBEBUILDER_ASSETS=$PWD/assets";
        format!("env -i {folders} {}", mirrors.join(" "))
    }

    /// What the script said, as `Ok` if it succeeded.
    async fn install_with(&self, variables: &str, arguments: &str) -> Result<String, String> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-servers");
        let command = format!("{} {variables} '{script}' {arguments}", self.env());
        let output = sh(self.home.path(), &command).await;
        let said = String::from_utf8(output.stderr).unwrap();
        if output.status.success() {
            Ok(said)
        } else {
            Err(said)
        }
    }

    async fn install(&self, arguments: &str) -> Result<String, String> {
        self.install_with("", arguments).await
    }

    /// Checks that the script and `Sandbox::program` both choose this etcd. Returns what the script
    /// said.
    async fn assert_uses_etcd(&self, version: &str, folder: &str) -> String {
        let path = self.home.path().join(folder).join("etcd");
        let said = self.install("etcd").await.unwrap();
        assert_has(&said, &format!("etcd {version} at {}", path.display()));
        let tests = std::env::current_exe().unwrap();
        let arguments = "--ignored --nocapture prints_the_path_of_etcd";
        let command = format!("{} '{}' {arguments}", self.env(), tests.display());
        assert_has(&self.run(&command).await, &format!("etcd={path:?}"));
        said
    }

    /// Gives the machine an apt whose `etcd-server` has this file name and holds this version.
    async fn with_debian_package(&self, file: &str, version: &str) {
        let apt = format!(
            r#"case "$*" in indextargets*) echo file:/debian/ ;; *download*) : > {file} ;; esac"#
        );
        let dpkg = r#"cp -r "$HOME/deb/usr" ."#;
        self.run(&format!(
            "fake path/apt-get '{apt}'; fake path/dpkg-deb '{dpkg}'; etcd deb/usr/bin {version}"
        ))
        .await;
    }
}

#[track_caller]
fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

#[test]
#[ignore = "other tests run it, in an environment of their own"]
fn prints_the_path_of_etcd() {
    println!("etcd={:?}", Sandbox::program("etcd").unwrap());
}

#[tokio::test]
async fn downloads_only_what_is_missing_even_if_conda_fails() {
    let machine = Machine::new().await;
    let present = "program assets/kube-controller-manager; program path/kubectl";
    machine.run(present).await;
    machine.run("fake path/conda 'exit 1'").await;
    let list = format!("for it in {OWN_FOLDER}/*; do $it; done; ls .cache/kube-steady");
    let expected = "consul\netcd Version: 3.5.21\nkube-apiserver\nvault\nbin\n";

    machine.install("").await.unwrap();
    assert_eq!(machine.run(&list).await, expected);

    machine.on_the_server("rm -r ./*").await;
    machine.install("").await.unwrap();
    assert_eq!(machine.run(&list).await, expected);
}

#[tokio::test]
async fn a_bad_checksum_or_a_failed_download_installs_nothing_and_says_why() {
    let machine = Machine::new().await;
    let tamper = "echo tampered | tee -a KUBERNETES/*/bin/*/*/kubectl VAULT/*/*.zip ETCD/*/*.gz";
    machine.on_the_server(tamper).await;
    for (program, words) in [
        ("kubectl", "checksum"),
        ("vault", "checksum"),
        ("etcd", "checksum"),
        ("kube-controller-manager", "cannot download"),
        ("consul nonsense", "do not know"),
    ] {
        assert_has(&machine.install(program).await.unwrap_err(), words);
    }
    assert_eq!(machine.run(&format!("ls {OWN_FOLDER}")).await, "");
}

#[tokio::test]
async fn a_chosen_version_is_installed_although_another_is_there() {
    let machine = Machine::new().await;
    machine.install("kube-apiserver").await.unwrap();
    let install = async |version: &str| {
        let chosen = format!("KUBE_STEADY_KUBERNETES={version}");
        machine.install_with(&chosen, "kube-apiserver").await
    };
    assert_has(&install("latest").await.unwrap_err(), "no version such as");
    install("1.30.3").await.unwrap();
    let chosen = ".cache/kube-steady/kubernetes-1.30.3/kube-apiserver";
    assert_eq!(machine.run(chosen).await, "kube-apiserver\n1.30.3\n");
    let default = format!("{OWN_FOLDER}/kube-apiserver");
    assert_eq!(machine.run(&default).await, "kube-apiserver\n");
}

#[tokio::test]
async fn the_script_and_the_sandbox_choose_the_first_modern_etcd_or_else_the_first() {
    let machine = Machine::new().await;
    machine.on_the_server("rm -r ETCD").await;
    let old = format!("etcd assets 3.4.16; etcd path 3.5.9; etcd {OWN_FOLDER} 3.5.12");
    machine.run(&old).await;
    machine.assert_uses_etcd("3.4.16", "assets").await;
    machine.run("chmod -x assets/etcd").await;
    machine.assert_uses_etcd("3.5.9", "path").await;
    for (version, folder) in [
        ("3.5.13", OWN_FOLDER),
        ("3.6.0-rc.1", "path"),
        ("3.10.0", "assets"),
    ] {
        machine.run(&format!("etcd {folder} {version}")).await;
        machine.assert_uses_etcd(version, folder).await;
    }
}

#[tokio::test]
async fn an_old_etcd_is_upgraded_and_a_failed_upgrade_is_tried_again_a_day_later() {
    let machine = Machine::new().await;
    let link = format!("etcd old 3.4.16; mkdir -p {OWN_FOLDER}; ln -s $PWD/old/etcd {OWN_FOLDER}");
    machine.run(&link).await;
    machine.on_the_server("mv ETCD away").await;
    let said = machine.assert_uses_etcd("3.4.16", OWN_FOLDER).await;
    assert_has(&said, "older than 3.5.13");

    machine.on_the_server("mv away ETCD").await;
    machine.assert_uses_etcd("3.4.16", OWN_FOLDER).await;

    let age = "touch -d '25 hours ago' .cache/kube-steady/etcd-upgrade-failed";
    machine.run(age).await;
    machine.assert_uses_etcd("3.5.21", OWN_FOLDER).await;
    assert_eq!(machine.run("old/etcd").await, "etcd Version: 3.4.16\n");
}

#[tokio::test]
async fn a_modern_etcd_that_is_required_is_always_tried_for_and_no_other_will_do() {
    let machine = Machine::new().await;
    machine.run("etcd path 3.4.16").await;
    machine.on_the_server("mv ETCD away").await;
    let require = async || machine.install("--require-modern-etcd etcd").await;
    assert_has(&require().await.unwrap_err(), "3.5.13 or later");

    machine.on_the_server("mv away ETCD").await;
    assert_has(&require().await.unwrap(), "using etcd 3.5.21");
}

#[tokio::test]
async fn debians_etcd_comes_first_unless_it_is_old_or_fails_its_pinned_checksum() {
    let (pinned, other) = ("etcd-server_3.5.16-4_amd64.deb", "etcd-server_0_all.deb");
    for (file, packaged, used, words) in [
        (other, "3.5.16", "3.5.16", "no pinned checksum"),
        (other, "3.4.23", "3.5.21", "no modern etcd"),
        (pinned, "3.5.16", "3.5.21", "does not match"),
    ] {
        let machine = Machine::new().await;
        machine.with_debian_package(file, packaged).await;
        assert_has(&machine.assert_uses_etcd(used, OWN_FOLDER).await, words);
    }
}
