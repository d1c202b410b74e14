//! Every generated dataset trains to finite weights. `CHECKRAIL_CASES` sets the number of datasets.

use checkrail_engine::{Rng, derive_rng};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::support::TestDirectory;

/// Returns an integer in `1..=max` from a log-uniform distribution.
fn sample_log_uniform(max: f32, rng: &mut Rng) -> f32 {
    max.powf(rng.random_range(0.0..=1.0)).round()
}

#[test]
fn generated_datasets_train_to_finite_weights() {
    let case_count = std::env::var("CHECKRAIL_CASES").map_or(24, |text| text.parse().unwrap());
    for case in 0..case_count {
        let test_dir = TestDirectory::new();
        let rng = &mut derive_rng(case, "property", []);
        for image in 0..rng.random_range(1..=4) {
            let size = [(); 2].map(|()| if rng.random_bool(0.15) { 1.0 } else { sample_log_uniform(900.0, rng) });
            let object_count = *[0, 1, sample_log_uniform(2000.0, rng) as usize, 2000].choose(rng).unwrap();
            let objects = (0..object_count.max(usize::from(image == 0))).map(|_| {
                let [width, height] = size.map(|side| sample_log_uniform(side, rng));
                let [x, y] = [size[0] - width, size[1] - height].map(|max_offset| rng.random_range(0.0..=max_offset));
                (*["ant", "bee", "cat"].choose(rng).unwrap(), [x, y, x + width, y + height])
            });
            test_dir.write_voc_sample(
                &format!("data/{image}"),
                size.map(|side| side as u32),
                &objects.collect::<Vec<_>>(),
            );
        }
        let base_flags = "--backbone mini --set turn=0.5 --model";
        let side = sample_log_uniform(200.0, rng);
        let variant = ["od-api", "tf-faster-rcnn", "keras-frcnn"][case as usize % 3];
        let model = match case % 8 {
            1 => format!("{base_flags} frcnn-r50-c4 --like {variant} --imgsz {side} --set regions=16"),
            2 => format!("{base_flags} ssd-mobilenet-v1 --imgsz {side}"),
            3 => format!("{base_flags} blitznet300 --imgsz {side}x50"),
            0 => format!("--model frcnn-r18-fpn --imgsz {side} --set regions=64"),
            _ => "--backbone mini".into(),
        };
        let batch = rng.random_range(1..=7);
        let precision = ["auto", "f32"].choose(rng).unwrap();
        println!("case {case}: {model} --batch {batch} --precision {precision}");
        test_dir.run(&format!("train data {model} --weights none --batch {batch} --precision {precision} --steps 3 --seed {case} --out run"));
        test_dir.assert_trained("run", 3);
        test_dir.run("predict run data/0.png");
    }
}
