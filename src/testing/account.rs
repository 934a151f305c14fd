//! A service account whose permissions a test controls.

use std::path::{Path, PathBuf};

use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRoleBinding, RoleBinding},
};
use kube_client::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams},
};
use parking_lot::Mutex;

use super::{ControlPlane, control_plane::client_from, failed_to, random_name, wait_for, yaml};
use crate::{Access, ErrorKind, Manifest, Result, preflight};

/// A service account in the namespace `default`, made by [`ControlPlane::account`]. Changes to its
/// permissions return once the API server acts on them.
#[derive(Debug)]
pub struct Account {
    name: String,
    kubeconfig: PathBuf,
    admin_kubeconfig: PathBuf,
    granted: Mutex<Vec<Access>>,
}

impl Account {
    pub(super) async fn create(plane: &ControlPlane) -> Result<Self> {
        let name = random_name("account");
        let mut account = ServiceAccount::default();
        account.metadata.name = Some(name.clone());
        let api: Api<ServiceAccount> = Api::namespaced(plane.client()?, "default");
        api.create(&Default::default(), &account)
            .await
            .map_err(failed_to("create a service account"))?;
        let issued = api
            .create_token_request(&name, &Default::default(), &TokenRequest::default())
            .await
            .map_err(failed_to("get a token"))?;
        // The fields are read as JSON, since their Rust types vary with the Kubernetes version.
        let issued = serde_json::to_value(issued).map_err(failed_to("read a token"))?;
        let token = issued["status"]["token"].as_str().unwrap_or_default();
        let kubeconfig = plane.kubeconfig().with_file_name(&name);
        plane.write_kubeconfig(&kubeconfig, token)?;
        Ok(Self {
            name,
            kubeconfig,
            admin_kubeconfig: plane.kubeconfig().to_owned(),
            granted: Mutex::default(),
        })
    }

    /// Its name as the API server gives it: `system:serviceaccount:default:…`.
    pub fn user(&self) -> String {
        format!("system:serviceaccount:default:{}", self.name)
    }

    /// A new client that acts as this account, for an hour.
    ///
    /// # Errors
    ///
    /// If the control plane is gone.
    pub fn client(&self) -> Result<Client> {
        client_from(&self.kubeconfig)
    }

    /// A kubeconfig file for this account, for a program under test.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Adds permissions.
    ///
    /// # Errors
    ///
    /// If the server refuses.
    pub async fn grant(&self, access: impl IntoIterator<Item = Access>) -> Result<()> {
        let all = Access::merge(self.granted.lock().iter().cloned().chain(access));
        self.granted.lock().clone_from(&all);
        let admin = client_from(&self.admin_kubeconfig)?;
        let manifest = Manifest::for_user(self.user(), all.clone()).named(&self.name);
        yaml::apply(&admin, &manifest.to_string()).await?;
        self.wait_until_missing(&all, &[]).await
    }

    /// Takes away every permission that was granted here. A watch that is open stays open.
    ///
    /// # Errors
    ///
    /// If the server refuses.
    pub async fn revoke(&self) -> Result<()> {
        let admin = client_from(&self.admin_kubeconfig)?;
        let granted = std::mem::take(&mut *self.granted.lock());
        let ours = ListParams::default().fields(&format!("metadata.name={}", self.name));
        for access in &granted {
            let api: Api<DynamicObject> = match access.namespace() {
                Some(namespace) => Api::namespaced_with(
                    admin.clone(),
                    namespace,
                    &ApiResource::erase::<RoleBinding>(&()),
                ),
                None => Api::all_with(
                    admin.clone(),
                    &ApiResource::erase::<ClusterRoleBinding>(&()),
                ),
            };
            api.delete_collection(&DeleteParams::default(), &ours)
                .await
                .map_err(failed_to("delete a binding"))?;
        }
        self.wait_until_missing(&granted, &granted).await
    }

    /// Waits until the server denies exactly `missing` of `asked`. Its authorizer reads bindings
    /// from a cache, so a change takes a moment.
    async fn wait_until_missing(&self, asked: &[Access], missing: &[Access]) -> Result<()> {
        let client = self.client()?;
        let attempt = || async {
            match preflight(&client, asked.to_vec()).await {
                Ok(()) => Ok(missing.is_empty().then_some(())),
                Err(error) if error.kind() == ErrorKind::Forbidden => {
                    Ok((error.missing_access() == missing).then_some(()))
                }
                Err(error) => Err(error),
            }
        };
        wait_for("a change of permissions to take effect", attempt).await
    }
}
