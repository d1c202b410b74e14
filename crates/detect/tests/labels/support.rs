//! A temporary dataset directory, and assertions on the result of loading it.

use std::fs;
use std::path::PathBuf;

use checkrail_detect::data::{Dataset, DatasetOptions, Splits};
use checkrail_engine::{Size, derive_rng};
use checkrail_findings::{Code, Finding, Level, Result, Summary};
use image::RgbImage;
use rand::RngExt;

pub const IMAGE_SIZE: Size<u32> = Size::new(100, 80);

/// Returns a Pascal VOC file for an image of [`IMAGE_SIZE`], with a class name and `[x1, y1, x2, y2]` for each object.
pub fn format_voc(objects: &[(&str, [u32; 4])]) -> String {
    let objects = objects.iter().map(|(name, [x1, y1, x2, y2])| {
        let corners = format!("<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>");
        format!("<object><name>{name}</name><bndbox>{corners}</bndbox></object>\n")
    });
    let Size { width, height } = IMAGE_SIZE;
    format!(
        "<annotation><size><width>{width}</width><height>{height}</height></size>\n{}</annotation>",
        String::from_iter(objects)
    )
}

pub struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        // The extra level keeps the search for sibling directories away from other tests' files.
        self.0.path().join("project").join(name)
    }

    fn create_parent_directories(&self, name: &str) -> PathBuf {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.create_parent_directories(name), content).unwrap();
    }

    /// Writes random pixels, which are seeded by `name`.
    pub fn write_image(&self, name: &str, size: Size<u32>) {
        let mut rng = derive_rng(0, name, []);
        let image = RgbImage::from_fn(size.width, size.height, |_, _| image::Rgb(rng.random()));
        image.save(self.create_parent_directories(name)).unwrap();
    }

    /// Writes `STEM.png`, and `STEM.xml` with one object of `class`.
    pub fn write_voc_sample(&self, stem: &str, class: &str) {
        self.write_image(&format!("{stem}.png"), IMAGE_SIZE);
        self.write_file(&format!("{stem}.xml"), format_voc(&[(class, [10, 20, 50, 60])]));
    }

    pub fn load(&self, name: &str) -> LoadOutcome {
        self.load_with(name, &DatasetOptions::default())
    }

    pub fn load_with(&self, name: &str, options: &DatasetOptions) -> LoadOutcome {
        let mut summary = Summary::default();
        let result = Dataset::load(&self.get_path(name), options, &mut summary);
        summary.findings.extend(result.as_ref().err().cloned());
        LoadOutcome { result, findings: summary.findings }
    }
}

pub struct LoadOutcome {
    result: Result<Dataset>,
    findings: Vec<Finding>,
}

impl LoadOutcome {
    #[track_caller]
    pub fn get_dataset(&self) -> &Dataset {
        self.result.as_ref().unwrap()
    }

    /// Returns the error that failed the load, which must have `code`.
    #[track_caller]
    pub fn get_error(&self, code: Code) -> &Finding {
        let Err(error) = &self.result else { panic!("expected the error {code:?}, got {:#?}", self.findings) };
        assert_eq!((error.code, error.level), (code, Level::Error), "{error}");
        error
    }

    /// Returns each object as `stem class x1 y1 x2 y2`, rounded to a tenth of a pixel and sorted.
    #[track_caller]
    pub fn list_boxes(&self) -> Vec<String> {
        let dataset = self.get_dataset();
        let mut lines = Vec::new();
        for sample in &dataset.samples {
            let stem = sample.source.path.file_stem().unwrap().display();
            lines.extend(sample.objects.iter().map(|object| {
                let [x1, y1, x2, y2] = <[f32; 4]>::from(object.rect).map(|edge| (10.0 * edge).round() / 10.0);
                let suffix = if object.is_ignored { " ignored" } else { "" };
                format!("{stem} {} {x1} {y1} {x2} {y2}{suffix}", dataset.classes[object.class])
            }));
        }
        lines.sort();
        lines
    }

    /// Returns the number of samples whose declared splits are exactly `splits`.
    #[track_caller]
    pub fn count_samples(&self, splits: Splits) -> usize {
        self.get_dataset().samples.iter().filter(|sample| sample.splits == splits).count()
    }

    pub fn has_finding(&self, code: Code) -> bool {
        self.findings.iter().any(|finding| finding.code == code)
    }

    #[track_caller]
    pub fn assert_counts(&self, image_count: usize, box_count: usize) -> &Self {
        assert_eq!(self.get_dataset().samples.len(), image_count, "{:#?}", self.findings);
        assert_eq!(self.list_boxes().len(), box_count, "{:#?}", self.findings);
        self
    }

    /// Asserts that a finding with `code` and `level` mentions all of `values`: file names, locations, numbers or keys.
    #[track_caller]
    pub fn assert_finding(&self, code: Code, level: Level, values: &[&str]) -> &Self {
        let is_match = |finding: &Finding| {
            let text = format!("{}, {}: {}; {}", finding.file, finding.place, finding.message, finding.hint);
            finding.code == code && finding.level == level && values.iter().all(|value| text.contains(value))
        };
        assert!(self.findings.iter().any(is_match), "no {level:?} {code:?} with {values:?} in {:#?}", self.findings);
        self
    }
}
