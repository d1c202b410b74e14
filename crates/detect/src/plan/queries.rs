//! Fits a set-prediction model's input and queries to the data. Each query detects one object at most, so an image or a
//! tile must not hold more objects than the model has queries.

use checkrail_config::Overrides;
use checkrail_engine::Size;
use checkrail_findings::{Code, Finding, Result};

use crate::data::Sample;
use crate::models::BoxConfig;
use crate::settings::Settings;
use crate::transforms::GeometricTransform;
use crate::transforms::preprocess::{MAX_RESIZE_PERCENT, MAX_RESIZED_SIDE, PreprocessConfig, Resize};

/// Queries are added up to this count, which is DINO's (Zhang et al. 2022). The cost of self-attention and of matching
/// grows faster than linearly, so more crowded images are tiled.
const MAX_ADDED_QUERY_COUNT: usize = 900;
const QUERY_COUNT_MULTIPLE: usize = 50;
/// The ratios of an image's side to a tile's side that are tried, in this order.
const TILING_FACTORS: [usize; 8] = [2, 3, 4, 6, 8, 12, 16, 24];
const MIN_TILE_SIDE: usize = 64;
const MAX_TILE_SIDE: usize = 800;
/// The resolution of the crop positions at which objects are counted, as the number of steps per side of a crop.
const STEPS_PER_CROP_SIDE: f32 = 16.0;
/// Bounds the memory for the counts of an image that is much larger than a crop.
const MAX_STEPS_PER_IMAGE_SIDE: f32 = 1024.0;

/// The image with the most objects in one input of the network.
struct CrowdedImage<'a> {
    sample: &'a Sample,
    object_count: usize,
}

/// Returns an upper bound on the number of objects in any crop of `crop_size` from `sample`, resized to `resized_size`.
fn count_objects_per_crop(sample: &Sample, resized_size: Size, crop_size: Size<f32>) -> usize {
    let transform = GeometricTransform::resize(sample.size, resized_size);
    let step = crop_size
        .zip_with(resized_size, |crop, side| (crop / STEPS_PER_CROP_SIDE).max(side as f32 / MAX_STEPS_PER_IMAGE_SIDE));
    let grid_size = resized_size.zip_with(step, |side, step| (side as f32 / step) as usize + 2);
    // The cells that hold the origin of a crop that intersects `start..end`.
    let find_cells = |start: f32, end: f32, crop_side: f32, step: f32, cell_count: usize| {
        [(start - crop_side) / step, end / step + 1.0].map(|cell| (cell as usize).min(cell_count - 1))
    };
    // Each object adds 1 to a rectangle of cells, which four entries of a 2-D difference array express.
    let mut differences = vec![0_isize; grid_size.area()];
    for object in sample.objects.iter().filter(|object| !object.is_ignored) {
        let rect = transform.apply_to_box(object.rect);
        let [left, right] = find_cells(rect.x1, rect.x2, crop_size.width, step.width, grid_size.width);
        let [top, bottom] = find_cells(rect.y1, rect.y2, crop_size.height, step.height, grid_size.height);
        for (x, y, sign) in [(left, top, 1), (right, top, -1), (left, bottom, -1), (right, bottom, 1)] {
            differences[y * grid_size.width + x] += sign;
        }
    }
    let mut counts = vec![0; grid_size.width];
    let mut max_count = 0;
    for row in differences.chunks(grid_size.width) {
        let mut row_sum = 0;
        for (count, difference) in counts.iter_mut().zip(row) {
            row_sum += difference;
            *count += row_sum;
            max_count = max_count.max(*count);
        }
    }
    max_count.cast_unsigned()
}

/// Returns the most crowded of `samples`, if one input of the network may hold more than `query_count` of its objects.
/// `scale_jitter` is the largest factor by which augmentation shrinks an image before it crops a tile.
fn find_crowded_image<'a>(
    samples: &[&'a Sample],
    input: &PreprocessConfig,
    scale_jitter: f32,
    query_count: usize,
) -> Option<CrowdedImage<'a>> {
    let count_objects = |sample: &Sample| match input.tile {
        Some(tile_size) => {
            let crop_size = tile_size.map(|side| side as f32 * scale_jitter);
            count_objects_per_crop(sample, input.compute_resized_size(sample.size), crop_size)
        }
        None => sample.objects.iter().filter(|object| !object.is_ignored).count(),
    };
    let candidates = samples.iter().filter(|sample| sample.objects.len() > query_count);
    candidates
        .map(|&sample| CrowdedImage { sample, object_count: count_objects(sample) })
        .filter(|image| image.object_count > query_count)
        .max_by_key(|image| image.object_count)
}

/// Returns the number of queries for `object_count` objects. A quarter more leaves the matching a choice for each one.
fn compute_required_query_count(object_count: usize) -> usize {
    (object_count + object_count / 4).next_multiple_of(QUERY_COUNT_MULTIPLE)
}

fn enlarge_resize(resize: Resize, factor: usize) -> Resize {
    let enlarge_side = |side: usize| (side * factor).min(MAX_RESIZED_SIDE);
    match resize {
        Resize::Longest(side) => Resize::Longest(enlarge_side(side)),
        Resize::Exact(size) => Resize::Exact(size.map(enlarge_side)),
        Resize::Between(min_size, max_size) => Resize::Between(enlarge_side(min_size), enlarge_side(max_size)),
        Resize::Percent(percent) => Resize::Percent((percent * factor).min(MAX_RESIZE_PERCENT)),
    }
}

/// Returns the side of a square tile with about the pixels that the model of `settings` takes for `sample`.
pub(super) fn compute_tile_side(settings: &Settings, sample: &Sample) -> usize {
    let side = settings.input.compute_input_size(sample.size).area().isqrt();
    let divisor = settings.architecture.get_input_padding().size_divisibility;
    side.clamp(MIN_TILE_SIDE, MAX_TILE_SIDE).next_multiple_of(divisor)
}

/// Returns the input with the fewest tiles for which [`MAX_ADDED_QUERY_COUNT`] queries suffice, if there is one. The
/// image grows and the tiles keep the model's input size, unless `overrides` fix `imgsz`: then the tiles shrink.
fn fit_tiles(
    settings: &Settings,
    overrides: &Overrides,
    samples: &[&Sample],
    crowded_sample: &Sample,
) -> Option<PreprocessConfig> {
    let input = &settings.input;
    let divisor = settings.architecture.get_input_padding().size_divisibility;
    let resized_side = input.compute_resized_size(crowded_sample.size).area().isqrt();
    let create_input = |factor: usize| {
        let (imgsz, side) = match overrides.contains_key("imgsz") {
            true => (input.imgsz, (resized_side / factor).max(MIN_TILE_SIDE).next_multiple_of(divisor)),
            false => (enlarge_resize(input.imgsz, factor), compute_tile_side(settings, crowded_sample)),
        };
        let tile_overlap = if overrides.contains_key("tile_overlap") { input.tile_overlap } else { side / 6 };
        PreprocessConfig { imgsz, tile: Some(Size::square(side)), tile_overlap, ..input.clone() }
    };
    let has_enough_queries = |input: &PreprocessConfig| {
        find_crowded_image(samples, input, settings.augment.scale_jitter, 0)
            .is_none_or(|image| compute_required_query_count(image.object_count) <= MAX_ADDED_QUERY_COUNT)
    };
    TILING_FACTORS.into_iter().map(create_input).filter(|input| input.check().is_ok()).find(has_enough_queries)
}

fn describe_input(input: &PreprocessConfig) -> &'static str {
    if input.tile.is_some() { "a tile of this image can hold" } else { "this image has" }
}

/// Adds queries, and tiles if that is not enough, until the most crowded of `samples` fits. It changes no setting that
/// `overrides` have.
fn fit_query_count(
    settings: &mut Settings,
    overrides: &Overrides,
    samples: &[&Sample],
    query_count: usize,
) -> Result<Option<Finding>> {
    let scale_jitter = settings.augment.scale_jitter;
    let Some(CrowdedImage { sample, object_count }) =
        find_crowded_image(samples, &settings.input, scale_jitter, query_count)
    else {
        return Ok(None);
    };
    let problem =
        format!("{} {object_count} objects, and the model has {query_count} queries", describe_input(&settings.input));
    let mut changes = Vec::new();
    let mut hint = "--set queries=N sets the number of queries, and --set tile=[W,H] splits the images instead";
    if compute_required_query_count(object_count) > MAX_ADDED_QUERY_COUNT
        && !overrides.contains_key("tile")
        && let Some(input @ PreprocessConfig { imgsz, tile: Some(tile_size), .. }) =
            fit_tiles(settings, overrides, samples, sample)
    {
        changes.push(format!("tiles of {tile_size} at imgsz {imgsz}"));
        hint = "a model with tiles cannot be exported; --set tile=none --set queries=N trains on whole images";
        settings.input = input;
    }
    if let Some(image) = find_crowded_image(samples, &settings.input, scale_jitter, query_count) {
        let fitted_count = compute_required_query_count(image.object_count).min(MAX_ADDED_QUERY_COUNT);
        if fitted_count > query_count {
            settings.architecture =
                Overrides::default().set("queries", fitted_count).resolve(settings.architecture.clone())?;
            changes.push(format!("{fitted_count} queries"));
        }
    }
    Ok((!changes.is_empty()).then(|| {
        let message = format!("{problem}, so this run uses {}", changes.join(" and "));
        sample.source.attach_location(Finding::note(Code::Crowded, message).hint(hint))
    }))
}

/// Makes an untiled `imgsz` of one number a square, and rounds an exact size or a tile to the nearest multiple of the
/// model's size divisibility. Such a model has no mask for padding.
fn round_input_size(settings: &mut Settings) -> Option<Finding> {
    let divisor = settings.architecture.get_input_padding().size_divisibility;
    if divisor == 1 {
        return None;
    }
    let PreprocessConfig { imgsz, tile, tile_overlap, .. } = &mut settings.input;
    if let (Resize::Longest(side), None) = (*imgsz, *tile) {
        *imgsz = Resize::Exact(Size::square(side));
    }
    let (key, size) = match (tile.as_mut(), imgsz) {
        (Some(size), _) => ("tile", size),
        (None, Resize::Exact(size)) => ("imgsz", size),
        _ => return None,
    };
    let requested_size = *size;
    *size = requested_size.map(|side| ((side + divisor / 2) / divisor).max(1) * divisor);
    let size = *size;
    *tile_overlap = tile.map_or(*tile_overlap, |tile_size| (*tile_overlap).min(tile_size.shorter_side() / 2));
    (size != requested_size).then(|| {
        let model = &settings.sources.model;
        let message =
            format!("`{key}`={requested_size} is rounded to {size}, since {model} takes multiples of {divisor} px");
        Finding::note(Code::RoundedSize, message)
    })
}

/// Fits the input size, `queries` and `detections` of a set-prediction model to the images of `train` and `val`, and
/// appends a note for each change to `findings`. Other models are left as they are.
pub fn fit_queries(
    settings: &mut Settings,
    overrides: &Overrides,
    [train, val]: [&[Sample]; 2],
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let Some(query_count) = settings.architecture.family.count_queries() else { return Ok(()) };
    findings.extend(round_input_size(settings));
    if !overrides.contains_key("queries") && !settings.is_conversion() {
        let samples: Vec<&Sample> = train.iter().chain(val).collect();
        findings.extend(fit_query_count(settings, overrides, &samples, query_count)?);
    }
    let architecture = &mut settings.architecture;
    let fitted_count = architecture.family.count_queries().unwrap_or(query_count);
    if !overrides.contains_key("detections") && (fitted_count > query_count || overrides.contains_key("queries")) {
        architecture.box_config.max_detections = fitted_count.max(BoxConfig::default().max_detections);
    }
    Ok(())
}

/// Reports the most crowded image of `train` and `val` that has more objects than the model has queries.
pub fn lint_query_count(settings: &Settings, train: &[Sample], val: &[Sample]) -> Option<Finding> {
    let query_count = settings.architecture.family.count_queries()?;
    let samples: Vec<&Sample> = train.iter().chain(val).collect();
    let CrowdedImage { sample, object_count } =
        find_crowded_image(&samples, &settings.input, settings.augment.scale_jitter, query_count)?;
    let message = format!(
        "{} {object_count} objects, but `queries`={query_count}, so {} of them can be neither learned nor detected",
        describe_input(&settings.input),
        object_count - query_count
    );
    let hint = format!(
        "add --set queries={}, or split the images into smaller tiles with --set tile=[W,H]",
        compute_required_query_count(object_count)
    );
    Some(sample.source.attach_location(Finding::note(Code::Crowded, message).hint(hint)))
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Rect, derive_rng};
    use rand::RngExt;

    use super::*;
    use crate::structures::Annotation;

    #[test]
    fn the_object_count_per_crop_is_a_close_upper_bound() {
        let mut rng = derive_rng(0, "test", []);
        let size = Size::new(200, 120);
        let objects = (0..300).map(|_| {
            let center = [rng.random_range(4.0..196.0), rng.random_range(4.0..116.0)];
            Annotation::new(Rect::from_center_size(center, Size::square(8.0)), 0)
        });
        let sample = Sample { size, objects: objects.collect(), ..Sample::default() };
        let counts = (0..150).flat_map(|x| (0..80).map(move |y| [x as f32, y as f32])).map(|origin| {
            let crop = Rect::new(0.0, 0.0, 50.0, 40.0).translate(origin);
            sample.objects.iter().filter(|object| object.rect.intersection_area(&crop) > 0.0).count()
        });
        let exact_count = counts.max().unwrap();
        let bound = count_objects_per_crop(&sample, size, Size::new(50.0, 40.0));
        assert!((exact_count..=exact_count * 5 / 4).contains(&bound), "{bound} for {exact_count}");
        assert_eq!(count_objects_per_crop(&sample, size, Size::square(500.0)), 300);
    }
}
