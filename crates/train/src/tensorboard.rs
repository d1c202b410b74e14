//! The metrics log in TensorBoard's format: TensorFlow `Event` messages, framed as in a TFRecord file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use checkrail_weights::compute_masked_crc32c;
use prost::Message;
use serde_json::Value;

/// `SessionLog.START`, at which a reader discards the events that it has from this step on.
const SESSION_START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, required, tag = 2)]
    simple_value: f32,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

/// Appends every number in `value` to `scalars`. Its tag is `tag` followed by the keys of its path in `value`.
fn collect_scalars(tag: String, value: &Value, scalars: &mut Vec<Scalar>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| collect_scalars(format!("{tag}/{key}"), field, scalars))
        }
        _ => scalars.extend(value.as_f64().map(|number| Scalar { tag, simple_value: number as f32 })),
    }
}

fn unix_time() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub struct EventWriter(File);

impl EventWriter {
    /// Creates a new event file in `directory`, since a killed command may have left a partial record in the previous
    /// one. File names sort by time.
    pub fn create(directory: &Path) -> io::Result<Self> {
        let time = unix_time();
        let name = format!("events.out.tfevents.{}.{:06}", time.as_secs(), time.subsec_micros());
        let mut writer = Self(File::create(directory.join(name))?);
        writer.write_event(Event { file_version: Some("brain.Event:2".into()), ..Event::default() }).map(|()| writer)
    }

    fn write_event(&mut self, event: Event) -> io::Result<()> {
        let content = Event { wall_time: unix_time().as_secs_f64(), ..event }.encode_to_vec();
        let length = (content.len() as u64).to_le_bytes();
        let checksum = |bytes| compute_masked_crc32c(bytes).to_le_bytes();
        self.0.write_all(&[&length[..], &checksum(&length[..]), &content, &checksum(&content)].concat())
    }

    /// Makes readers discard the events after `step`, since the run repeats those steps.
    pub fn purge_after_step(&mut self, step: u64) -> io::Result<()> {
        self.write_event(Event {
            step: step + 1,
            session_log: Some(SessionLog { status: SESSION_START }),
            ..Event::default()
        })
    }

    /// Writes the numbers in `record`, a line of `metrics.jsonl`.
    pub fn write_metrics(&mut self, record: &Value) -> io::Result<()> {
        let mut scalars = Vec::new();
        for (key, field) in record.as_object().into_iter().flatten().filter(|(key, _)| *key != "step") {
            collect_scalars(key.clone(), field, &mut scalars);
        }
        let step = record["step"].as_u64().unwrap_or(0);
        self.write_event(Event { step, summary: Some(Summary { value: scalars }), ..Event::default() })
    }
}
