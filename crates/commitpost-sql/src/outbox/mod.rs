//! Outbox tables.
