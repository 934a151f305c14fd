//! Asks the server each access review only once in an exploration.
//!
//! An operator may review dozens of permissions each time that it starts. It runs as the
//! administrator here, so the answers never change.

use std::{collections::HashMap, sync::Arc};

use http::{Request, Response, header};
use kube_client::{Client, Result, client::Body};
use parking_lot::Mutex;

use crate::testing::explorer::compare::NAMESPACE;

/// The answer to each review, by the review's body. Both have an alias for the run's namespace.
#[derive(Clone, Default)]
pub(super) struct Reviews(Arc<Mutex<HashMap<String, Response<String>>>>);

impl Reviews {
    /// Sends any request of the run in `namespace`.
    pub(super) async fn send(
        self,
        client: Client,
        namespace: String,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        if !request.uri().path().ends_with("/selfsubjectaccessreviews") {
            return client.send(request).await;
        }
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let with_alias =
            |bytes: &[u8]| String::from_utf8_lossy(bytes).replace(&namespace, NAMESPACE);
        let review = with_alias(&body);
        let known = self.0.lock().get(&review).cloned();
        let answer = match known {
            Some(answer) => answer,
            None => {
                let (mut head, body) = client
                    .send(Request::from_parts(head, body.into()))
                    .await?
                    .into_parts();
                head.headers.remove(header::CONTENT_LENGTH);
                let answer = Response::from_parts(head, with_alias(&body.collect_bytes().await?));
                if answer.status().is_success() {
                    self.0.lock().insert(review, answer.clone());
                }
                answer
            }
        };
        Ok(answer.map(|text| text.replace(NAMESPACE, &namespace).into_bytes().into()))
    }
}
