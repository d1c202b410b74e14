//! Image decoding: EXIF orientation, color types, bit depths and corrupt files.

use std::io::Cursor;

use checkrail::{Summary, read_picture};
use checkrail_detect::data::{Dataset, DatasetOptions};
use image::{DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, RgbImage};

use crate::support::{CAT_LABELS, TINY_DETECTOR, TestDirectory, create_noise_image, format_voc_xml};

fn encode_image(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// Returns a black JPEG with the EXIF `orientation`, and a white box from (10, 20) to (50, 60) of its stored pixels.
fn encode_oriented_jpeg([width, height]: [u32; 2], orientation: u8) -> Vec<u8> {
    let image = RgbImage::from_fn(width, height, |x, y| {
        image::Rgb([if (10..50).contains(&x) && (20..60).contains(&y) { 255 } else { 0 }; 3])
    });
    let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation, 0, 0, 0, 0, 0, 0, 0]].concat();
    let mut bytes = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(&mut bytes);
    encoder.set_exif_metadata(exif).unwrap();
    encoder.encode_image(&image).unwrap();
    bytes
}

/// Returns the bounding box of the bright pixels of the image `name`, decoded as for prediction.
fn find_bright_box(test_dir: &TestDirectory, name: &str) -> [f32; 4] {
    let (image, _) = read_picture(&test_dir.path(name), u16::MAX).unwrap();
    let bright_pixels = (0..image.width * image.height)
        .filter(|index| image.rgb[3 * index] > 128)
        .map(|index| [index % image.width, index / image.width].map(|coordinate| coordinate as f32));
    bright_pixels.fold([f32::MAX, f32::MAX, 0.0, 0.0], |[x1, y1, x2, y2], [x, y]| {
        [x1.min(x), y1.min(y), x2.max(x + 1.0), y2.max(y + 1.0)]
    })
}

#[track_caller]
fn assert_same_detections(test_dir: &TestDirectory, first_image: &str, second_image: &str) {
    let [first_boxes, second_boxes] = [first_image, second_image]
        .map(|image| test_dir.run(&format!("predict run {image} --conf 0 --json")).json()["boxes"].clone());
    assert!(first_boxes[0].is_object() && first_boxes == second_boxes);
}

/// <https://github.com/facebookresearch/detectron2/issues/788>
#[test]
fn boxes_match_their_objects_in_raw_and_exif_oriented_labels() {
    for orientation in 2..=8 {
        let test_dir = TestDirectory::new();
        test_dir.write("data/a.jpg", encode_oriented_jpeg([160, 90], orientation));
        let oriented_box @ [x1, y1, x2, y2] = find_bright_box(&test_dir, "data/a.jpg");
        let expected = [format!("a cat {x1} {y1} {x2} {y2}")];
        test_dir.write(
            "data/a.xml",
            format_voc_xml(if orientation >= 5 { [90, 160] } else { [160, 90] }, &[("cat", oriented_box)]),
        );
        assert_eq!(test_dir.load_boxes("data"), expected);
        if orientation >= 5 {
            test_dir.write("data/a.xml", format_voc_xml([160, 90], &CAT_LABELS));
            assert_eq!(test_dir.load_boxes("data"), expected, "orientation {orientation}");
            test_dir.check("data").assert_repaired("orientation", &["a.xml"]);
        }
    }
}

#[test]
fn hard_negative_boxes_are_oriented_like_objects() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/a.jpg", encode_oriented_jpeg([160, 90], 6));
    // Only the stored image is wide enough for the second box.
    test_dir.write("data/boxes.txt", "a.jpg,10,20,50,60,cat\na.jpg,100,20,150,60,cat\na.jpg,10,20,50,60,bg\n");
    let dataset = Dataset::load(&test_dir.path("data"), &DatasetOptions::default(), &mut Summary::default()).unwrap();
    assert_eq!(dataset.samples[0].hard_negative_boxes, [find_bright_box(&test_dir, "data/a.jpg").into()]);
}

/// <https://github.com/thtrieu/darkflow/issues/774>
#[test]
fn an_ambiguous_orientation_is_reported_drawn_both_ways_and_configurable() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/a.jpg", encode_oriented_jpeg([160, 90], 3));
    test_dir.write("data/a.xml", format_voc_xml([160, 90], &CAT_LABELS));
    test_dir.check("data --draw previews").assert_note("orientation", &["label_frame"]);
    assert_ne!(test_dir.read("previews/labels-01-a-upright.jpg"), test_dir.read("previews/labels-01-a-stored.jpg"));
    test_dir.check("data --set label_frame=stored --draw raw").assert_no_finding("orientation");
    assert_eq!(test_dir.read("raw/labels-01-a.jpg"), test_dir.read("previews/labels-01-a-stored.jpg"));
}

/// <https://github.com/OlafenwaMoses/ImageAI/issues/345>
#[test]
fn a_missing_size_is_read_from_the_image() {
    let test_dir = TestDirectory::with_voc_images(2);
    test_dir.write("data/cat0.xml", format_voc_xml([0, 0], &CAT_LABELS));
    test_dir.write("data/cat1.xml", format_voc_xml([0, 0], &CAT_LABELS).replace("size>", "other>"));
    assert_eq!(
        test_dir
            .check("data")
            .assert_counts(2, 2)
            .assert_repaired("missing-size", &["100x80"])
            .findings_with_code("missing-size")
            .len(),
        2
    );
}

/// <https://github.com/facebookresearch/detectron2/issues/3328>
#[test]
fn labels_for_resized_copies_are_rescaled_if_rare_and_stop_the_run_if_common() {
    let test_dir = TestDirectory::with_voc_images(3);
    let doubled = format_voc_xml([200, 160], &[("cat", [100.0, 40.0, 180.0, 120.0])]);
    test_dir.write("data/cat0.xml", &doubled);
    assert_eq!(test_dir.load_boxes("data")[0], "cat0 cat 50 20 90 60");
    test_dir.write("data/cat1.xml", &doubled);
    test_dir
        .check_expecting_error("data --draw previews")
        .assert_error("size-mismatch", &["200x160", "100x80", "size_mismatch=rescale"]);
    assert!(test_dir.path("previews/labels-01-cat0.jpg").exists());
    test_dir.check("data --set size_mismatch=rescale").assert_counts(3, 3).assert_no_finding("clipped-box");
}

/// <https://github.com/matterport/Mask_RCNN/issues/578>
#[test]
fn every_color_type_and_format_gives_the_predictions_of_rgb() {
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    let gray = DynamicImage::from(DynamicImage::from(create_noise_image("grey", [100, 80])).to_luma8());
    let mut transparent = gray.to_rgba8();
    transparent.put_pixel(0, 0, image::Rgba([0; 4]));
    test_dir.write("transparent.png", encode_image(transparent, ImageFormat::Png));
    assert_eq!(read_picture(&test_dir.path("transparent.png"), u16::MAX).unwrap().0.rgb[..3], [255; 3]);
    let color_types = [
        gray.to_rgb8().into(),
        gray.clone(),
        gray.to_luma_alpha8().into(),
        gray.to_rgba8().into(),
        gray.to_luma16().into(),
        gray.to_rgba16().into(),
    ];
    let other_formats = [ImageFormat::Bmp, ImageFormat::Tiff, ImageFormat::WebP, ImageFormat::Gif]
        .map(|format| encode_image(gray.to_rgb8(), format));
    let predictions = color_types
        .map(|image: DynamicImage| encode_image(image, ImageFormat::Png))
        .into_iter()
        .chain(other_formats)
        .map(|bytes| {
            test_dir.write("misnamed.jpg", bytes);
            test_dir.run("predict run misnamed.jpg --conf 0 --json").json()["boxes"].clone()
        });
    let predictions: Vec<_> = predictions.collect();
    assert!(predictions[0][0].is_object() && predictions.iter().all(|boxes| *boxes == predictions[0]));
}

/// <https://github.com/ultralytics/ultralytics/issues/21645>
#[test]
fn twelve_bit_images_use_the_full_range_in_prediction_too() {
    let test_dir = TestDirectory::with_voc_images(1);
    let image_8_bit = DynamicImage::from(create_noise_image("shades", [100, 80])).to_luma8();
    let image_12_bit = ImageBuffer::from_fn(100, 80, |x, y| {
        Luma([(f32::from(image_8_bit[(x, y)][0]) * 4095.0 / 255.0).round() as u16])
    });
    test_dir.write("data/cat0.png", encode_image(image_12_bit, ImageFormat::Png));
    test_dir.write("8-bit.png", encode_image(image_8_bit, ImageFormat::Png));
    test_dir
        .run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"))
        .assert_note("deep-image", &["4095 counts as white"]);
    assert_same_detections(&test_dir, "data/cat0.png", "8-bit.png");
}

/// <https://github.com/eg4000/SKU110K_CVPR19/issues/28>, <https://github.com/ultralytics/yolov5/issues/3731>
#[test]
fn slightly_truncated_jpegs_are_kept_and_unreadable_ones_are_skipped() {
    for size in [[640, 480], [64, 64]] {
        let test_dir = TestDirectory::with_voc_images(10);
        let jpeg = encode_image(create_noise_image("photo", size), ImageFormat::Jpeg);
        let files = [
            ("nearly", jpeg[..jpeg.len() - 23].into()),
            ("half", jpeg[..jpeg.len() / 2].into()),
            ("empty", Vec::new()),
            ("padded", [&jpeg[..], b"extra"].concat()),
        ];
        for (name, bytes) in &files {
            test_dir.write(&format!("data/{name}.jpg"), bytes);
            test_dir.write(&format!("data/{name}.xml"), format_voc_xml(size, &CAT_LABELS));
        }
        let output = test_dir.check("data");
        output
            .assert_counts(12, 12)
            .assert_repaired("truncated-image", &["nearly.jpg"])
            .assert_skipped("truncated-image", &["half.jpg"]);
        output.assert_skipped("unreadable-image", &["empty.jpg"]);
        assert!(!output.stdout.contains("padded"));
        test_dir.run(&format!("train data {TINY_DETECTOR} --val none --epochs 1 --out run"));
        assert!(files.iter().all(|(name, bytes)| test_dir.read(&format!("data/{name}.jpg")) == *bytes));
        (0..2).for_each(|index| test_dir.write(&format!("data/cat{index}.png"), "not an image"));
        test_dir.check_expecting_error("data").assert_finding("too-much-skipped", &["4 of the 14 "]);
    }
}

#[test]
fn an_image_deleted_during_the_run_is_skipped() {
    let test_dir = TestDirectory::with_voc_images(2);
    let mut child =
        test_dir.spawn(&format!("train data {TINY_DETECTOR} --set batch=1 --set imgsz=100 --steps 300 --out run"));
    test_dir.wait_for_step("run", 1);
    test_dir.remove("data/cat0.png");
    assert!(child.wait().unwrap().success());
    test_dir.assert_trained("run", 300);
    assert!(test_dir.read_text("run/findings.json").contains("cat0.png"));
}

#[test]
fn floating_point_images_are_scaled_by_the_range_of_the_dataset() {
    let test_dir = TestDirectory::with_voc_images(1);
    let mut image_8_bit = create_noise_image("shades", [100, 80]);
    image_8_bit.put_pixel(0, 0, image::Rgb([0, 255, 0]));
    let temperatures = ImageBuffer::from_fn(100, 80, |x, y| {
        image::Rgb(image_8_bit[(x, y)].0.map(|value| 270.0 + f32::from(value) / 4.0))
    });
    test_dir.write("data/cat0.png", encode_image(temperatures, ImageFormat::Tiff));
    test_dir.write("8-bit.png", encode_image(image_8_bit, ImageFormat::Png));
    test_dir
        .run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"))
        .assert_note("deep-image", &[" 270 ", " 333.75 "]);
    assert_same_detections(&test_dir, "data/cat0.png", "8-bit.png");
}
