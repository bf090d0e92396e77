//! The commitpost relay, for embedding in an application
