//! A real mutating webhook, for the objects of one namespace.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use kube::api::PostParams;
use serde_json::{Value, json};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring, pki_types::PrivatePkcs8KeyDer},
};

use crate::{
    Cluster, eventually,
    net::{Server, accept},
};

/// The name of the ConfigMap that shows whether the API server calls the webhook yet.
const PROBE: &str = "webhook-probe";

/// Answers each create and update in the namespace with the JSON patch that `mutate` gives.
pub async fn mutating(
    cluster: &Cluster<'_>,
    mutate: impl Fn(&Value) -> Value + Send + Sync + 'static,
) -> Server {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    #[allow(
        deprecated,
        reason = "ring is the provider that the tests already build"
    )]
    let provider = Arc::new(ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into());
    let tls = TlsAcceptor::from(Arc::new(config.unwrap()));
    let mutate = Arc::new(mutate);
    let server = accept("127.0.0.1:0", move |stream| {
        let handshake = tls.accept(stream);
        let mutate = mutate.clone();
        let service = service_fn(move |request| review(request, mutate.clone()));
        async move {
            if let Ok(stream) = handshake.await {
                let connection =
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service);
                drop(connection.await);
            }
        }
    })
    .await;

    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": cluster.ns},
        "webhooks": [{
            "name": "mutate.steady.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.ns}},
            "rules": [{
                "operations": ["CREATE", "UPDATE"],
                "apiGroups": ["", "apps"],
                "apiVersions": ["*"],
                "resources": ["*"],
                "scope": "Namespaced",
            }],
            "clientConfig": {
                "url": format!("https://{}", server.address),
                "caBundle": ByteString(identity.cert.pem().into()),
            },
        }],
    });
    cluster
        .plane
        .apply(&configuration.to_string())
        .await
        .unwrap();
    let dry_run = PostParams {
        dry_run: true,
        field_manager: None,
    };
    let probe: ConfigMap = cluster.object(PROBE, json!({}));
    eventually("the webhook is called", async || {
        let stored = cluster.api().create(&dry_run, &probe).await;
        stored.is_ok_and(|it: ConfigMap| it.data.is_some())
    })
    .await;
    server
}

async fn review(
    request: Request<Incoming>,
    mutate: Arc<impl Fn(&Value) -> Value>,
) -> Result<Response<String>, Infallible> {
    let body = request.into_body().collect().await.unwrap().to_bytes();
    let mut review: Value = serde_json::from_slice(&body).unwrap();
    let request = review["request"].take();
    let patch = match request["name"] == PROBE {
        true => json!([{"op": "add", "path": "/data", "value": {"called": ""}}]),
        false => mutate(&request["object"]),
    };
    review["response"] = json!({
        "uid": request["uid"],
        "allowed": true,
        "patchType": "JSONPatch",
        "patch": ByteString(patch.to_string().into()),
    });
    let response = Response::builder().header("content-type", "application/json");
    Ok(response.body(review.to_string()).unwrap())
}
