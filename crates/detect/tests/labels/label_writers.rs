//! Writes one set of labels in every format, for the tests that must hold in all of them.

use checkrail_engine::Size;
use serde_json::{Value, json};

use crate::support::TestDirectory;
use crate::tfrecord_writer::{RecordObject, encode_record};

pub const WIDTH: u32 = 64;
pub const HEIGHT: u32 = 32;
/// VisDrone has fixed classes, so every format uses its first two.
pub const CLASSES: [&str; 2] = ["pedestrian", "people"];
/// Stands for a coordinate that is not a number.
const INVALID_NUMBER: &str = "oops";

#[derive(Clone, Debug, PartialEq)]
pub struct TestObject {
    pub class: usize,
    pub corners: [u32; 4],
    /// Its first coordinate is written as [`INVALID_NUMBER`].
    pub is_corrupt: bool,
}

#[derive(Clone, Debug)]
pub struct TestImage {
    pub split: &'static str,
    pub stem: String,
    pub objects: Vec<TestObject>,
}

impl TestImage {
    pub fn get_path(&self) -> String {
        format!("data/{}/images/{}", self.split, self.get_name())
    }

    fn get_name(&self) -> String {
        format!("{}.png", self.stem)
    }

    fn join_objects(&self, format_object: impl Fn(&TestObject) -> String) -> String {
        self.objects.iter().map(format_object).collect()
    }

    fn map_objects(&self, to_json: impl Fn(&TestObject) -> Value) -> Vec<Value> {
        self.objects.iter().map(to_json).collect()
    }
}

impl TestObject {
    fn get_class(&self) -> &'static str {
        CLASSES[self.class]
    }

    /// Returns the numbers of the box in `layout`, with the image's sides scaled to `extent` if that is given.
    fn to_values(&self, layout: &str, extent: Option<f64>) -> [Value; 4] {
        let [x1, y1, x2, y2] = self.corners.map(f64::from);
        let numbers = match layout {
            "xyxy" => [x1, y1, x2, y2],
            "xywh" => [x1, y1, x2 - x1, y2 - y1],
            _ => [x1.midpoint(x2), y1.midpoint(y2), x2 - x1, y2 - y1],
        };
        std::array::from_fn(|index| match index {
            0 if self.is_corrupt => INVALID_NUMBER.into(),
            _ => (numbers[index] * extent.map_or(1.0, |extent| extent / f64::from([WIDTH, HEIGHT][index % 2]))).into(),
        })
    }

    fn to_texts(&self, layout: &str, extent: Option<f64>) -> [String; 4] {
        self.to_values(layout, extent)
            .map(|value| value.as_f64().map_or(INVALID_NUMBER.into(), |number| number.to_string()))
    }

    fn join(&self, layout: &str, separator: &str) -> String {
        self.to_texts(layout, None).join(separator)
    }
}

pub enum Writer {
    /// With the extension of the files.
    PerImage(&'static str, fn(&TestImage) -> String),
    /// With the name of the file in each split's directory.
    PerSplit(&'static str, fn(&[TestImage]) -> String),
    TfRecord,
}

pub struct TestFormat {
    pub name: &'static str,
    pub writer: Writer,
    /// The name and the text of a file in the root of the dataset.
    pub sidecar: Option<[&'static str; 2]>,
}

fn write_voc(image: &TestImage) -> String {
    let objects = image.join_objects(|object| {
        let [x1, y1, x2, y2] = object.to_texts("xyxy", None);
        let corners = format!("<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>");
        format!("<object><name>{}</name><bndbox>{corners}</bndbox></object>\n", object.get_class())
    });
    format!("<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>")
}

fn write_yolo(image: &TestImage) -> String {
    image.join_objects(|object| format!("{} {}\n", object.class, object.to_texts("cxcywh", Some(1.0)).join(" ")))
}

fn write_kitti(image: &TestImage) -> String {
    image.join_objects(|object| {
        format!("{} 0.0 0 -1.5 {} 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n", object.get_class(), object.join("xyxy", " "))
    })
}

fn write_visdrone(image: &TestImage) -> String {
    image.join_objects(|object| format!("{},1,{},0,0\n", object.join("xywh", ","), object.class + 1))
}

fn write_labelme(image: &TestImage) -> String {
    let shapes = image.map_objects(|object| {
        let [x1, y1, x2, y2] = object.to_values("xyxy", None);
        json!({"label": object.get_class(), "points": [[x1, y1], [x2, y2]], "shape_type": "rectangle"})
    });
    json!({"shapes": shapes, "imagePath": image.get_name(), "imageWidth": WIDTH, "imageHeight": HEIGHT}).to_string()
}

fn write_coco(images: &[TestImage]) -> String {
    let entries = images
        .iter()
        .map(|image| json!({"id": image.stem, "file_name": image.get_name(), "width": WIDTH, "height": HEIGHT}));
    let annotations = images.iter().flat_map(|image| {
        image.map_objects(|object| json!({"image_id": image.stem, "category_id": object.class, "bbox": object.to_values("xywh", None)}))
    });
    let categories = [0, 1].map(|id| json!({"id": id, "name": CLASSES[id]}));
    json!({"images": Vec::from_iter(entries), "annotations": Vec::from_iter(annotations), "categories": categories})
        .to_string()
}

fn write_cvat(images: &[TestImage]) -> String {
    let entries = images.iter().map(|image| {
        let boxes = image.join_objects(|object| {
            let [x1, y1, x2, y2] = object.to_texts("xyxy", None);
            format!("<box label='{}' xtl='{x1}' ytl='{y1}' xbr='{x2}' ybr='{y2}'/>\n", object.get_class())
        });
        format!("<image name='{}' width='{WIDTH}' height='{HEIGHT}'>\n{boxes}</image>\n", image.get_name())
    });
    format!("<annotations>\n{}</annotations>", String::from_iter(entries))
}

fn write_create_ml(images: &[TestImage]) -> String {
    let to_json = |object: &TestObject| {
        let [x, y, width, height] = object.to_values("cxcywh", None);
        json!({"label": object.get_class(), "coordinates": {"x": x, "y": y, "width": width, "height": height}})
    };
    Value::from_iter(
        images.iter().map(|image| json!({"image": image.get_name(), "annotations": image.map_objects(to_json)})),
    )
    .to_string()
}

fn write_label_studio(images: &[TestImage]) -> String {
    let to_json = |object: &TestObject| {
        let [x, y, width, height] = object.to_values("xywh", Some(100.0));
        let value = json!({"x": x, "y": y, "width": width, "height": height, "rectanglelabels": [object.get_class()]});
        json!({"original_width": WIDTH, "original_height": HEIGHT, "value": value})
    };
    let to_task = |image: &TestImage| json!({"data": {"image": format!("/data/upload/7/0a1b2c3d-{}", image.get_name())}, "annotations": [{"result": image.map_objects(to_json)}]});
    Value::from_iter(images.iter().map(to_task)).to_string()
}

fn to_via_region(object: &TestObject) -> [Value; 2] {
    let [x, y, width, height] = object.to_values("xywh", None);
    [json!({"name": "rect", "x": x, "y": y, "width": width, "height": height}), json!({"kind": object.get_class()})]
}

fn write_via_json(images: &[TestImage]) -> String {
    let to_json = |object: &TestObject| {
        let [shape, attributes] = to_via_region(object);
        json!({"shape_attributes": shape, "region_attributes": attributes})
    };
    let to_entry = |image: &TestImage| {
        (image.get_name() + "123", json!({"filename": image.get_name(), "regions": image.map_objects(to_json)}))
    };
    Value::from_iter(images.iter().map(to_entry)).to_string()
}

fn write_hugging_face(images: &[TestImage]) -> String {
    let to_line = |image: &TestImage| {
        let boxes = image.map_objects(|object| json!(object.to_values("xywh", None)));
        let objects = json!({"bbox": boxes, "category": image.map_objects(|object| object.class.into())});
        format!("{}\n", json!({"file_name": format!("images/{}", image.get_name()), "objects": objects}))
    };
    images.iter().map(to_line).collect()
}

fn write_rows(header: &str, images: &[TestImage], format_row: fn(&TestImage, &TestObject) -> String) -> String {
    header.to_string()
        + &String::from_iter(images.iter().map(|image| image.join_objects(|object| format_row(image, object) + "\n")))
}

fn write_csv(images: &[TestImage]) -> String {
    write_rows("filename,class,xmin,ymin,xmax,ymax\n", images, |image, object| {
        format!("{},{},{}", image.get_name(), object.get_class(), object.join("xyxy", ","))
    })
}

fn write_keras_frcnn(images: &[TestImage]) -> String {
    write_rows("", images, |image, object| {
        format!("{},{},{}", image.get_name(), object.join("xyxy", ","), object.get_class())
    })
}

fn write_sku110k(images: &[TestImage]) -> String {
    write_rows("", images, |image, object| {
        format!("{},{},{},{WIDTH},{HEIGHT}", image.get_name(), object.join("xyxy", ","), object.get_class())
    })
}

fn write_open_images(images: &[TestImage]) -> String {
    write_rows("ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n", images, |image, object| {
        let [x1, y1, x2, y2] = object.to_texts("xyxy", Some(1.0));
        format!("{},xclick,/m/0{},1,{x1},{x2},{y1},{y2},0", image.stem, object.class)
    })
}

fn write_via_csv(images: &[TestImage]) -> String {
    write_rows("filename,file_size,region_shape_attributes,region_attributes\n", images, |image, object| {
        let [shape, attributes] = to_via_region(object).map(|value| value.to_string().replace('"', "\"\""));
        format!("{},123,\"{shape}\",\"{attributes}\"", image.get_name())
    })
}

fn write_keras_yolo(images: &[TestImage]) -> String {
    let format_box = |object: &TestObject| format!(" {},{}", object.join("xyxy", ","), object.class);
    images.iter().map(|image| format!("{}{}\n", image.get_name(), image.join_objects(format_box))).collect()
}

const CLASS_LIST: Option<[&str; 2]> = Some(["classes.txt", "pedestrian\npeople\n"]);

pub const FORMATS: [TestFormat; 19] = {
    use Writer::{PerImage, PerSplit};
    const fn new(name: &'static str, writer: Writer, sidecar: Option<[&'static str; 2]>) -> TestFormat {
        TestFormat { name, writer, sidecar }
    }
    let yaml = "train: train/images\nval: val/images\nnames: [pedestrian, people]\n";
    [
        new("Pascal VOC", PerImage("xml", write_voc), None),
        new("YOLO", PerImage("txt", write_yolo), CLASS_LIST),
        new("YOLO", PerImage("txt", write_yolo), Some(["data.yaml", yaml])),
        new("KITTI", PerImage("txt", write_kitti), None),
        new("VisDrone", PerImage("txt", write_visdrone), None),
        new("LabelMe", PerImage("json", write_labelme), None),
        new("COCO", PerSplit("coco.json", write_coco), None),
        new("CVAT", PerSplit("annotations.xml", write_cvat), None),
        new("Create ML", PerSplit("create_ml.json", write_create_ml), None),
        new("Label Studio", PerSplit("project.json", write_label_studio), None),
        new("VIA", PerSplit("via.json", write_via_json), None),
        new("VIA", PerSplit("via.csv", write_via_csv), None),
        new("Hugging Face", PerSplit("metadata.jsonl", write_hugging_face), CLASS_LIST),
        new("CSV", PerSplit("boxes.csv", write_csv), None),
        new("keras-frcnn", PerSplit("boxes.txt", write_keras_frcnn), None),
        new("SKU-110K", PerSplit("boxes.csv", write_sku110k), None),
        new(
            "Open Images",
            PerSplit("bbox.csv", write_open_images),
            Some(["class-descriptions.csv", "/m/00,pedestrian\n/m/01,people\n"]),
        ),
        new("keras-yolo3", PerSplit("boxes.txt", write_keras_yolo), CLASS_LIST),
        new("TFRecord", Writer::TfRecord, None),
    ]
};

impl TestFormat {
    /// Returns the file that holds the labels of `image`.
    pub fn get_label_path(&self, image: &TestImage) -> String {
        match self.writer {
            Writer::PerImage(extension, _) => format!("data/{}/labels/{}.{extension}", image.split, image.stem),
            Writer::PerSplit(name, _) => format!("data/{}/{name}", image.split),
            Writer::TfRecord => format!("data/{}/boxes.record", image.split),
        }
    }

    /// Writes `images`, which are sorted by split, and their labels. `encode` turns text into a file's bytes.
    pub fn write(&self, directory: &TestDirectory, images: &[TestImage], encode: fn(&str) -> Vec<u8>) {
        images.iter().for_each(|image| directory.write_image(&image.get_path(), Size::new(WIDTH, HEIGHT)));
        self.sidecar.inspect(|[name, text]| directory.write_file(&format!("data/{name}"), encode(text)));
        let to_record = |image: &TestImage| {
            let to_box = |object: &TestObject| {
                object.to_values("xyxy", Some(1.0)).map(|value| value.as_f64().unwrap_or(f64::NAN) as f32)
            };
            let objects = image.objects.iter().map(|object| RecordObject {
                class_text: object.get_class(),
                class_id: object.class as u8 + 1,
                corners: to_box(object),
            });
            encode_record("image/filename", image.get_name().as_bytes(), &Vec::from_iter(objects))
        };
        for split in images.chunk_by(|first, second| first.split == second.split) {
            match self.writer {
                Writer::PerImage(_, write) => split
                    .iter()
                    .for_each(|image| directory.write_file(&self.get_label_path(image), encode(&write(image)))),
                Writer::PerSplit(_, write) => {
                    directory.write_file(&self.get_label_path(&split[0]), encode(&write(split)))
                }
                Writer::TfRecord => directory
                    .write_file(&self.get_label_path(&split[0]), Vec::from_iter(split.iter().flat_map(to_record))),
            }
        }
    }
}
