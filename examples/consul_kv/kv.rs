//! A small client for Consul's key-value store. Put the SDK of your own service in its place.

use k8s_openapi::ByteString;
use kube::{Client, Config};
use kube_steady::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

/// The keys under one prefix.
#[derive(Clone)]
pub struct Kv {
    /// kube's client serves as a plain HTTP client here.
    pub http: Client,
    pub prefix: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Entry {
    pub key: String,
    value: Option<ByteString>,
    /// Consul changes this index with each write.
    pub modify_index: u64,
}

impl Entry {
    pub fn json(&self) -> Value {
        let bytes = self.value.as_ref().map_or(&[][..], |it| &it.0);
        serde_json::from_slice(bytes).unwrap_or_default()
    }
}

impl Kv {
    /// `prefix` is a folder of keys that nothing else writes to.
    pub fn new(url: &str, token: &str, prefix: &str) -> anyhow::Result<Self> {
        let mut config = Config::new(url.parse()?);
        // Consul takes its token as a bearer token too.
        config.auth_info.token = Some(token.into());
        Ok(Self {
            http: Client::try_from(config)?,
            prefix: format!("{}/", prefix.trim_end_matches('/')),
        })
    }

    pub async fn list(&self) -> Result<Vec<Entry>> {
        self.run("", json!({"Verb": "get-tree"})).await
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let entries = self.run(key, json!({"Verb": "get-tree"})).await?;
        Ok(entries.into_iter().find(|entry| entry.key == key))
    }

    /// Writes only if the key is still at `index`, where 0 means that it does not exist.
    pub async fn put(&self, key: &str, value: &Value, index: u64) -> Result<()> {
        let value = ByteString(value.to_string().into());
        let operation = json!({"Verb": "cas", "Value": value, "Index": index});
        self.run(key, operation).await.map(drop)
    }

    /// Deletes only if the key is still at `index`. A key that has gone is `Ok`.
    pub async fn delete(&self, key: &str, index: u64) -> Result<()> {
        let operation = json!({"Verb": "delete-cas", "Index": index});
        self.run(key, operation).await.map(drop)
    }

    /// Sends a transaction of one operation.
    async fn run(&self, key: &str, mut operation: Value) -> Result<Vec<Entry>> {
        operation["Key"] = format!("{}{key}", self.prefix).into();
        let body = json!([{"KV": operation}]).to_string().into_bytes();
        let request = http::Request::put("/v1/txn").body(body).map_err(failed)?;
        let answer = match self.http.request_text(request).await {
            Err(kube::Error::Api(status)) if status.message.contains("index is stale") => {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("{key} has changed"),
                ));
            }
            answer => answer.map_err(failed)?,
        };
        let answer: Value = serde_json::from_str(&answer).map_err(failed)?;
        let mut entries = Vec::new();
        for result in answer["Results"].as_array().into_iter().flatten() {
            let mut entry = Entry::deserialize(&result["KV"]).map_err(failed)?;
            entry.key = entry.key.replacen(&self.prefix, "", 1);
            entries.push(entry);
        }
        Ok(entries)
    }
}

fn failed(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Unavailable, "cannot use Consul's keys").with_source(cause)
}
