//! Dead letters and the events held behind them.
//!
//! Only the relay that owns a key adds, releases or deletes its rows, through [`Parking`]. An
//! operator's commands, in [`letters`], only change a dead letter's state to ask for that.

pub mod letters;
pub mod lookup;
mod owner;

pub use owner::{Loaded, Parking};
