//! Every label reader, and the validation after it. The first byte selects the file to which the rest is written.
#![no_main]

use std::fs;

use checkrail_detect::data::{Dataset, DatasetOptions, Summary};
use checkrail_weights::compute_masked_crc32c;

const YOLO_LABELS: (&str, &[u8]) = ("a.txt", b"0 0.5 0.5 0.5 0.5\n");
/// The name of the fuzzed file, and the name and content of a valid file without which the loader would ignore it.
const FILES: [(&str, Option<(&str, &[u8])>); 16] = [
    ("a.xml", None),
    ("a.json", None),
    ("a.txt", None),
    ("labels.csv", None),
    ("raw.record", None),
    ("framed.record", None),
    ("map.pbtxt", Some(("a.record", b""))),
    ("data.yaml", Some(YOLO_LABELS)),
    ("train.txt", Some(YOLO_LABELS)),
    ("a.png", Some(YOLO_LABELS)),
    ("metadata.jsonl", None),
    ("boxes.txt", None),
    ("classes.txt", Some(YOLO_LABELS)),
    ("notes.json", Some(YOLO_LABELS)),
    ("classes.csv", Some(("boxes.csv", b"ImageID,Source,LabelName,XMin,XMax,YMin,YMax\na,x,/m/0,0.1,0.5,0.1,0.5\n"))),
    ("export.json", None),
];

/// Returns `example` as a TFRecord with valid checksums, which a fuzzer cannot generate.
fn frame_record(example: &[u8]) -> Vec<u8> {
    let compute_checksum = |bytes: &[u8]| compute_masked_crc32c(bytes).to_le_bytes();
    let length = (example.len() as u64).to_le_bytes();
    [&length[..], &compute_checksum(&length), example, &compute_checksum(example)].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&file_index, content)) = input.split_first() else { return };
    let (name, companion_file) = FILES[usize::from(file_index) % FILES.len()];
    let root = tempfile::tempdir().unwrap();
    // The loader searches parent directories for images. At this depth, it stays inside `root`.
    let directory = root.path().join("1/2/3");
    // A path in a YAML file could make the loader scan the whole file system.
    if name == "data.yaml" && (content.contains(&b'/') || content.contains(&b'\\') || content.contains(&0)) {
        return;
    }
    fs::create_dir_all(&directory).unwrap();
    std::env::set_current_dir(&directory).unwrap();
    fs::write(directory.join("a.png"), [&b"P5 20 16 255 "[..], &[9; 320]].concat()).unwrap();
    for (name, content) in [(name, content)].into_iter().chain(companion_file) {
        let is_framed = ["framed.record", "a.record"].contains(&name);
        fs::write(directory.join(name), if is_framed { frame_record(content) } else { content.into() }).unwrap();
    }
    let Ok(dataset) = Dataset::load(&directory, &DatasetOptions::default(), &mut Summary::default()) else { return };
    for sample in &dataset.samples {
        let image_size = sample.size.to_f32();
        for object in &sample.objects {
            assert!(object.rect.area() > 0.0 && object.rect == object.rect.clip_to_image(image_size), "{object:?}");
            assert!(!dataset.classes[object.class].is_empty());
        }
    }
});
