//! A resource as the API server sends it.
//!
//! One that could not be read would fail the whole list, and every namespace with it. So whatever its author can nest
//! without end is left as text, or passed over.

use std::borrow::Cow;

use kube::{api::ObjectMeta, core::NamespaceResourceScope};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, value::RawValue};

pub(super) const GROUP: &str = "tidegate.dev";
pub(super) const VERSION: &str = "v1alpha1";
pub(super) const KIND: &str = "RateLimitPolicy";
pub(super) const PLURAL: &str = "ratelimitpolicies";

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Object {
    #[serde(deserialize_with = "identity_alone")]
    pub(super) metadata: ObjectMeta,
    pub(super) spec: Option<Box<RawValue>>,
    #[serde(default)]
    pub(super) status: Value,
}

fn identity_alone<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        namespace: Option<String>,
        name: Option<String>,
        uid: Option<String>,
        generation: Option<i64>,
        resource_version: Option<String>,
    }

    let Identity { namespace, name, uid, generation, resource_version } =
        Identity::deserialize(input)?;
    Ok(ObjectMeta { namespace, name, uid, generation, resource_version, ..ObjectMeta::default() })
}

impl kube::Resource for Object {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
