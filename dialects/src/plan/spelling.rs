//! How a serialised plan spells the IR's own types, for `#[serde(with = ...)]`.

/// A dtype, as the IR's text has it.
pub mod dtype {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use crate::DType;

    /// Writes its name.
    pub fn serialize<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(dtype.name())
    }

    /// Reads its name.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
        let name = String::deserialize(deserializer)?;
        DType::from_name(&name).ok_or_else(|| de::Error::custom(format!("unknown dtype {name:?}")))
    }
}

/// A location, as an error prints it, or null if it is unknown.
pub(super) mod location {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::Location;

    pub fn serialize<S: Serializer>(location: &Location, serializer: S) -> Result<S::Ok, S::Error> {
        location.is_known().then(|| location.to_string()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Location, D::Error> {
        Ok(Location { file: Option::<String>::deserialize(deserializer)?.map(Into::into), ..Location::default() })
    }
}
