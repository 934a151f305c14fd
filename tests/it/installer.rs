//! `scripts/install-servers` on a machine with no conda, against a local copy of the makers' layout.

use std::{path::Path, process::Output};

use kube_steady::testing::Sandbox;
use support::{net::file_server, soon};

/// Builds releases whose programs only print their names.
const RELEASES: &str = r#"
set -eu
os=$(uname -s | tr A-Z a-z); arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
program() { printf '#!/bin/sh\necho %s\n' "${1##*/}" > "$1"; }
mkdir -p k8s/v1.34.3/bin/$os/$arch etcd/v3.5.21/etcd-v3.5.21-$os-$arch consul/1.7.3
(cd k8s/v1.34.3/bin/$os/$arch; for it in kubectl kube-apiserver; do program $it; sha256sum $it | cut -c1-64 | tr -d '\n' > $it.sha256; done)
cp -r k8s/v1.34.3 k8s/v1.30.3
(cd k8s/v1.30.3/bin/$os/$arch; echo 'echo 1.30.3' >> kube-apiserver; sha256sum kube-apiserver > kube-apiserver.sha256)
(cd etcd/v3.5.21; it=etcd-v3.5.21-$os-$arch; program $it/etcd; tar -czf $it.tar.gz $it; sha256sum $it/etcd $it.tar.gz > SHA256SUMS)
(cd consul/1.7.3; it=consul_1.7.3_${os}_$arch.zip; program consul; python3 -m zipfile -c $it consul; sha256sum consul $it > consul_1.7.3_SHA256SUMS)
"#;

const TOOLS: &str =
    "bash env awk cut tr uname mkdir mktemp rm mv chmod ln date tar gzip curl sha256sum unzip";

async fn sh(folder: &Path, script: &str) -> Output {
    soon(
        tokio::process::Command::new("/bin/sh")
            .args(["-c", script])
            .current_dir(folder)
            .output(),
    )
    .await
    .unwrap()
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn downloads_what_is_missing_and_refuses_a_bad_checksum() {
    let (releases, machine) = (Sandbox::new().unwrap(), Sandbox::new().unwrap());
    assert!(sh(releases.path(), RELEASES).await.status.success());
    let (server, home) = (file_server(releases.path().into()).await, machine.path());
    std::fs::create_dir(home.join("path")).unwrap();
    for tool in TOOLS.split(' ') {
        std::os::unix::fs::symlink(
            Sandbox::program(tool).unwrap(),
            home.join("path").join(tool),
        )
        .unwrap();
    }
    let mirrors = ["KUBERNETES", "k8s", "ETCD", "etcd", "CONSUL", "consul"]
        .chunks(2)
        .map(|it| format!("{}_RELEASES=http://{}/{} ", it[0], server.address, it[1]));
    let script = format!(
        "env -i HOME=$PWD PATH=$PWD/path KUBEBUILDER_ASSETS=$PWD/assets {} '{}/scripts/install-servers'",
        mirrors.collect::<String>(),
        env!("CARGO_MANIFEST_DIR")
    );
    let install = async |programs: &str| sh(home, &format!("{script} {programs}")).await;
    let installed = async || {
        String::from_utf8(
            sh(
                home,
                "for it in .cache/kube-steady/bin/*; do $it; done; ls .cache/kube-steady",
            )
            .await
            .stdout,
        )
        .unwrap()
    };

    // A conda that fails is no dead end, and what is there already is not fetched.
    sh(home, "mkdir assets; printf '#!/bin/sh\nexit 1' > path/conda; cp path/conda assets/kubelet; chmod +x path/conda assets/kubelet").await;
    let output = install("etcd consul kube-apiserver kubelet").await;
    assert!(output.status.success(), "{output:?}");
    assert_eq!(installed().await, "consul\netcd\nkube-apiserver\nbin\n");

    sh(
        releases.path(),
        "echo tampered | tee -a k8s/*/bin/*/*/kubectl",
    )
    .await;
    for (program, words) in [
        ("kubectl", "checksum"),
        ("kube-controller-manager", "cannot download"),
        ("nonsense", "do not know"),
    ] {
        let output = install(program).await;
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }

    // A chosen version is installed beside the default one, which does not stand in for it.
    let install_version = async |version: &str| {
        let chosen = format!("env -i KUBE_STEADY_KUBERNETES={version}");
        let script = script.replacen("env -i", &chosen, 1);
        sh(home, &format!("{script} etcd kube-apiserver")).await
    };
    let output = install_version("latest").await;
    assert!(String::from_utf8_lossy(&output.stderr).contains("no version such as"));
    let output = install_version("1.30.3").await;
    assert!(output.status.success(), "{output:?}");
    let output = sh(home, ".cache/kube-steady/kubernetes-1.30.3/kube-apiserver").await;
    assert_eq!(output.stdout, b"kube-apiserver\n1.30.3\n");

    drop(server);
    assert!(install("etcd consul").await.status.success());
    let expected = "consul\netcd\nkube-apiserver\nbin\nkubernetes-1.30.3\n";
    assert_eq!(installed().await, expected);
}
