//! The label readers and dataset loading, on files that each test writes.

mod corruption;
mod formats;
mod instance_masks;
mod label_tools;
mod label_writers;
mod splits;
mod support;
mod tfrecord_writer;
