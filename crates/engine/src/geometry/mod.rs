//! Sizes, boxes and sliding windows.

pub mod conv;
pub mod rect;
pub mod size;
