//! Charts of a run's metrics log.

use std::collections::BTreeMap;
use std::io::BufRead;

use checkrail_report::{Axis, Chart, Section, Series};
use serde::Deserialize;
use serde_json::{Map, Value};

/// A long curve is downsampled to between half this many points and this many.
const MAX_POINT_COUNT: usize = 400;
/// Each y-axis label, with the validation metrics that are plotted on it.
const SCORE_AXES: [(&str, &[&str]); 2] =
    [("score", &["ap", "ap50", "miou", "diagonal"]), ("dB", &["distortion", "magnitude_error"])];

/// A line of `metrics.jsonl`.
#[derive(Deserialize)]
struct MetricsRecord {
    step: f64,
    loss: Option<f64>,
    lr: Option<f64>,
    #[serde(default)]
    losses: BTreeMap<String, f64>,
    #[serde(default)]
    val: Map<String, Value>,
}

/// Consecutive points that are plotted as their mean.
#[derive(Clone, Copy)]
struct Bucket {
    step_sum: f64,
    value_sum: f64,
    point_count: usize,
}

impl Bucket {
    fn merge(self, other: Self) -> Self {
        Self {
            step_sum: self.step_sum + other.step_sum,
            value_sum: self.value_sum + other.value_sum,
            point_count: self.point_count + other.point_count,
        }
    }
}

/// A series in bounded memory: the bucket size doubles whenever there are [`MAX_POINT_COUNT`] full buckets.
#[derive(Default)]
struct Curve {
    buckets: Vec<Bucket>,
    log2_bucket_size: u32,
}

impl Curve {
    fn add_point(&mut self, step: f64, value: f64) {
        let point = Bucket { step_sum: step, value_sum: value, point_count: 1 };
        match self.buckets.last_mut() {
            Some(last) if last.point_count < 1 << self.log2_bucket_size => *last = last.merge(point),
            _ => {
                if self.buckets.len() == MAX_POINT_COUNT {
                    self.buckets = self.buckets.as_chunks().0.iter().map(|&[left, right]| left.merge(right)).collect();
                    self.log2_bucket_size += 1;
                }
                self.buckets.push(point);
            }
        }
    }

    fn to_series(&self, name: &str) -> Series {
        let compute_mean = |bucket: &Bucket| {
            let point_count = bucket.point_count as f64;
            (bucket.step_sum / point_count, bucket.value_sum / point_count)
        };
        Series::line(name, self.buckets.iter().map(compute_mean).collect())
    }
}

/// Plots the losses, validation metrics and learning rate in `metrics_log`. Returns `None` before the first step.
pub fn plot_metrics(metrics_log: impl BufRead) -> Option<Section> {
    let mut total_loss = Curve::default();
    let mut learning_rate = Curve::default();
    let mut losses = BTreeMap::<_, Curve>::new();
    let mut scores = BTreeMap::<_, Curve>::new();
    for line in metrics_log.lines().map_while(Result::ok) {
        let Ok(record) = serde_json::from_str::<MetricsRecord>(&line) else { continue };
        record.loss.inspect(|&loss| total_loss.add_point(record.step, loss));
        record.lr.inspect(|&lr| learning_rate.add_point(record.step, lr));
        for (name, loss) in record.losses {
            losses.entry(name).or_default().add_point(record.step, loss);
        }
        for (name, score) in record.val.into_iter().filter_map(|(name, score)| Some((name, score.as_f64()?))) {
            scores.entry(name).or_default().add_point(record.step, score);
        }
    }
    let mut loss_series = vec![total_loss.to_series("total")];
    loss_series.extend(losses.iter().map(|(name, curve)| curve.to_series(name)));
    let plot_over_steps = |y_axis, series| Chart::with_axes(Axis::linear("step"), y_axis, series);
    let mut charts = vec![plot_over_steps(Axis::logarithmic("loss"), loss_series)];
    for (axis_label, names) in SCORE_AXES {
        let series: Vec<_> = names.iter().filter_map(|&name| Some(scores.get(name)?.to_series(name))).collect();
        if !series.is_empty() {
            charts.push(plot_over_steps(Axis::unit_interval(axis_label), series));
        }
    }
    charts.push(plot_over_steps(Axis::linear("learning rate"), vec![learning_rate.to_series("lr")]));
    (!total_loss.buckets.is_empty()).then(|| Section::charts("Training", "", &charts))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downsampling_preserves_a_linear_curve() {
        let mut curve = Curve::default();
        (0..100_001).for_each(|step| curve.add_point(f64::from(step), f64::from(2 * step)));
        let points = curve.to_series("").points;
        assert!((MAX_POINT_COUNT / 2..=MAX_POINT_COUNT).contains(&points.len()));
        assert!(points.iter().all(|(step, value)| *value == 2.0 * step) && points[points.len() - 1].0 > 99_500.0);
    }
}
