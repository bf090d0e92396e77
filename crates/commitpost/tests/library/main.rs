//! The library with each driver, and the SQL inbox, against real databases.

mod consumer;
mod inbox;
mod outbox;
mod property;
mod scheduled;
mod vectors;
