//! In every format, loading a corrupted dataset gives the ground truth without exactly what the findings name, or an
//! error. `CHECKRAIL_CASES` sets the number of cases for each format.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use checkrail_detect::data::{Dataset, DatasetOptions};
use checkrail_engine::{Rng, derive_rng};
use checkrail_findings::{Code, Level, Result, Summary};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::label_writers::{CLASSES, FORMATS, TestFormat, TestImage, TestObject, Writer};
use crate::support::TestDirectory;

fn generate_images(rng: &mut Rng) -> Vec<TestImage> {
    let generate_image = |index: usize| {
        let objects = (0..rng.random_range(1..=3)).map(|column: u32| {
            let [x, y] = [20 * column + rng.random_range(0..8), rng.random_range(0..16)];
            let corners = [x, y, x + rng.random_range(4..12), y + rng.random_range(4..16)];
            TestObject { class: rng.random_range(0..2), corners, is_corrupt: false }
        });
        TestImage {
            split: if index < 16 { "train" } else { "val" },
            stem: format!("shot{index:02}"),
            objects: objects.collect(),
        }
    };
    (0..26).map(generate_image).collect()
}

/// The split and the objects of each image, by its stem.
type Labels = BTreeMap<String, (String, Vec<TestObject>)>;

fn load_labels(directory: &TestDirectory, summary: &mut Summary) -> Result<Labels> {
    let data = Dataset::load(&directory.get_path("data"), &DatasetOptions::default(), summary)?;
    let labels = data.samples.iter().map(|sample| {
        let objects = sample.objects.iter().map(|object| TestObject {
            class: CLASSES.iter().position(|name| *name == data.classes[object.class]).unwrap(),
            corners: <[f32; 4]>::from(object.rect).map(|edge| edge.round() as u32),
            is_corrupt: false,
        });
        (sample.source.path.file_stem().unwrap().display().to_string(), (sample.splits.join_names(), objects.collect()))
    });
    Ok(labels.collect())
}

fn to_labels(images: &[TestImage]) -> Labels {
    let list_intact = |image: &TestImage| image.objects.iter().filter(|object| !object.is_corrupt).cloned().collect();
    images.iter().map(|image| (image.stem.clone(), (image.split.into(), list_intact(image)))).collect()
}

#[test]
fn every_format_gives_the_same_labels_in_every_encoding() {
    let encodings: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        |text| text.trim_end().replace('\n', "\r\r").into(),
    ];
    let images = generate_images(&mut derive_rng(0, "formats", []));
    for (format, encode) in FORMATS.iter().flat_map(|format| encodings.map(|encode| (format, encode))) {
        let directory = TestDirectory::new();
        format.write(&directory, &images, encode);
        let mut summary = Summary::default();
        assert_eq!(load_labels(&directory, &mut summary), Ok(to_labels(&images)), "{}", format.name);
        assert!(
            summary
                .findings
                .iter()
                .any(|finding| finding.code == Code::Format && finding.message.contains(format.name)),
            "{}",
            format.name
        );
        assert_eq!((&summary.files.skipped, &summary.files.excluded), (&vec![], &vec![]), "{}", format.name);
    }
}

/// Corrupts one file of `image`, and returns whether that can affect every image of its split.
fn corrupt_file(directory: &TestDirectory, format: &TestFormat, image: &TestImage, rng: &mut Rng) -> bool {
    let is_label = rng.random_bool(0.5);
    let name = if is_label { format.get_label_path(image) } else { image.get_path() };
    let Ok(bytes) = fs::read(directory.get_path(&name)) else { return false };
    // A file of rows that is truncated between two digits is still valid.
    let can_truncate = !name.ends_with(".txt") && !name.ends_with(".csv") && !bytes.is_empty();
    match rng.random_range(0..4) {
        0 => fs::remove_file(directory.get_path(&name)).unwrap(),
        1 => fs::rename(directory.get_path(&name), directory.get_path(&name.replace(".", "_copy."))).unwrap(),
        2 if can_truncate => directory.write_file(&name, &bytes[..rng.random_range(0..bytes.len() * 3 / 4 + 1)]),
        _ => directory.write_file(&name, Vec::from_iter((0..200).map(|_| rng.random::<u8>()))),
    }
    is_label && !matches!(format.writer, Writer::PerImage(..))
}

/// Returns whether the data was accepted.
fn check_case(format: &TestFormat, rng: &mut Rng) -> bool {
    let directory = TestDirectory::new();
    let mut images = generate_images(rng);
    let mut corrupted = BTreeSet::new();
    for _ in 0..rng.random_range(0..3) {
        let image = &mut images[rng.random_range(0..26)];
        image.objects[0].is_corrupt = true;
        corrupted.insert(image.stem.clone());
    }
    format.write(&directory, &images, |text| text.into());
    for _ in 0..rng.random_range(1..4) {
        let image = images.choose(rng).unwrap();
        let affects_split = corrupt_file(&directory, format, image, rng);
        let affected =
            images.iter().filter(|other| other.stem == image.stem || (affects_split && other.split == image.split));
        corrupted.extend(affected.map(|image| image.stem.clone()));
    }
    let mut summary = Summary::default();
    let Ok(mut actual) = load_labels(&directory, &mut summary) else { return false };
    let mut mentions = Vec::new();
    // The records that this test writes declare no image size.
    for finding in summary.findings.iter().filter(|finding| finding.code != Code::MissingSize) {
        let others = finding.occurrences.iter().map(|other| format!("{} {}", other.file, other.message));
        let texts = others.chain([format!("{} {}", finding.file, finding.message)]);
        mentions.extend(texts.map(|text| (finding.code, finding.level, text)));
    }
    let context = format!("{}: {mentions:#?}", format.name);
    let splits: BTreeSet<String> = actual.values().map(|(split, _)| split.clone()).collect();
    assert_eq!(splits.len(), 2, "a split is gone in {context}");
    let mut skipped_object_count = 0;
    for (image, (stem, expected)) in images.iter().zip(to_labels(&images)) {
        let is_named = mentions.iter().any(|(.., text)| text.contains(&stem));
        let is_label_missing = fs::read(directory.get_path(&format.get_label_path(image))).map_or(true, |bytes| {
            !matches!(format.writer, Writer::PerImage(..)) && !String::from_utf8_lossy(&bytes).contains(&stem)
        });
        match actual.remove(&stem) {
            Some(labels) if labels == expected => skipped_object_count += image.objects.len() - expected.1.len(),
            // A YOLO image whose label file is gone is background, and is named as such.
            Some((_, objects)) => assert!(
                objects.is_empty() && format.name == "YOLO" && is_named && corrupted.contains(&stem),
                "{stem} in {context}"
            ),
            // No finding can name a deleted image whose label is missing too.
            None if !directory.get_path(&image.get_path()).exists()
                && is_label_missing
                && corrupted.contains(&stem) => {}
            None => assert!(is_named && corrupted.contains(&stem), "{stem} in {context}"),
        }
        assert!(corrupted.contains(&stem) || !is_named, "{stem} is intact in {context}");
    }
    // A renamed YOLO image whose labels are unreadable is background too. Readable labels would report a missing image.
    actual.retain(|stem, (_, objects)| {
        let is_reported = |expected_code: Code, name: &str| {
            mentions.iter().any(|(code, _, text)| *code == expected_code && text.contains(name))
        };
        let has_labels = is_reported(Code::MissingImage, stem.trim_end_matches("_copy"));
        !(format.name == "YOLO" && objects.is_empty() && is_reported(Code::UnlabelledImage, stem) && !has_labels)
    });
    assert!(actual.is_empty(), "{actual:?} in {context}");
    let reported_count =
        mentions.iter().filter(|(code, level, _)| (*code, *level) == (Code::BadObject, Level::Skipped)).count();
    assert!(reported_count >= skipped_object_count, "{context}");
    true
}

#[test]
fn corrupted_data_loses_only_what_the_findings_name_or_fails() {
    let case_count = std::env::var("CHECKRAIL_CASES").map_or(24, |count| count.parse().unwrap());
    for (format, index) in FORMATS.iter().zip(0..) {
        let accepted = (0..case_count).filter(|&case| check_case(format, &mut derive_rng(case, "damage", [index])));
        assert!(accepted.count() > 0, "{} refuses every case", format.name);
    }
}
