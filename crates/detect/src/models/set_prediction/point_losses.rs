//! The mask costs and losses of RF-DETR-Seg, which are computed at sampled points (Kirillov et al. 2020).
//!
//! All masks of a step select their points from one random pool. Bilinear sampling commutes with the head's last, linear
//! layers, so features are sampled once for each decoder layer, and no dense mask is computed.
//!
//! Shapes: `N` images, `C` channels, `P` points of a mask, `M` matched queries whose objects have masks.

use checkrail_engine::{Loss, LossReduction, Result, Size, Tape, Tensor, Var, sigmoid, softplus};
use rand::RngExt;

use super::query_masks::{QueryMaskHead, compute_linear_taps};
use crate::models::Batch;
use crate::models::interface::CHANNEL_DIM;

/// The weight of the cross-entropy and of the Dice term, in the assignment's cost and in the loss.
const TERM_WEIGHT: f32 = 5.0;
const PIXELS_PER_POINT: usize = 16;
/// The pool has this many candidates for each point of a mask.
const OVERSAMPLING: usize = 3;
/// This fraction of a mask's points is the candidates with the least certain logits. The rest are uniform.
const UNCERTAIN_FRACTION: f32 = 0.75;
const TOKEN_DIM: usize = 2;

/// A query that is matched to an object with a mask.
pub struct MaskMatch {
    pub image_index: usize,
    pub query_index: usize,
    pub target_index: usize,
}

pub struct PointSampler<'a> {
    head: &'a QueryMaskHead,
    /// `[x, y]` as fractions of the padded input: the candidates, and then the uniform points.
    pub points: Vec<[f32; 2]>,
    /// `P`
    point_count: usize,
    /// The assignment uses this many first candidates.
    cost_point_count: usize,
    /// For each image and object, its mask's value at each of `points`.
    labels: Vec<Vec<Option<Vec<f32>>>>,
    /// For each decoder layer and then for the proposals, `[N, 1, points.len(), C]`.
    embeddings: Vec<Var>,
}

fn count_uncertain_points(point_count: usize) -> usize {
    (UNCERTAIN_FRACTION * point_count as f32) as usize
}

/// Samples `features` `[N, H, W, C]` bilinearly, and returns `[N, 1, points.len(), C]`.
fn sample_features(tape: &mut Tape, features: &Var, points: &[[f32; 2]]) -> Result<Var> {
    let [batch_size, height, width, channels] = features.shape();
    let (indices, weights): (Vec<usize>, Vec<f32>) = (points.iter())
        .flat_map(|&[x, y]| {
            let combine = |(row, row_weight): (usize, f32)| {
                compute_linear_taps(x, width).map(|(column, weight)| (row * width + column, row_weight * weight))
            };
            compute_linear_taps(y, height).map(combine)
        })
        .flatten()
        .unzip();
    let tokens = tape.flatten_tokens(features)?;
    let mut corners = tape.index_select(&tokens, TOKEN_DIM, &indices)?;
    corners = tape.reshape(&corners, [batch_size, points.len(), 4, channels])?;
    corners = tape.mul(&corners, &Var::constant(Tensor::new([1, points.len(), 4, 1], &weights)?))?;
    let sums = tape.sum(&corners, &[TOKEN_DIM])?;
    tape.reshape(&sums, [batch_size, 1, points.len(), channels])
}

impl<'a> PointSampler<'a> {
    /// `memory` encodes `batch`, which is padded to `input_size`.
    pub fn new(
        tape: &mut Tape,
        head: &'a QueryMaskHead,
        memory: &Var,
        input_size: Size,
        batch: &Batch,
    ) -> Result<Self> {
        let mut features = head.compute_pixel_features(tape, memory, input_size)?;
        let size = features[0].tensor().spatial_size();
        // The proposals read the features before the first block.
        features.rotate_left(1);
        let cost_point_count = (size.area() / PIXELS_PER_POINT).max(1);
        let point_count = cost_point_count.max(size.height);
        let pool_size = OVERSAMPLING * point_count + point_count - count_uncertain_points(point_count);
        let mut rng = batch.derive_rngs("mask points").next();
        let points = Vec::from_iter((0..pool_size).map(|_| rng.as_mut().map_or([0.5; 2], |rng| rng.random())));
        let Size { width, height } = input_size.to_f32();
        let labels = batch.targets.iter().map(|targets| {
            let masks = targets.instances.iter().map(|instance| instance.mask.as_ref());
            masks
                .map(|mask| {
                    mask.map(|mask| {
                        points.iter().map(|&[x, y]| mask.contains_point([x * width, y * height]).into()).collect()
                    })
                })
                .collect()
        });
        let embed_points = |features: Var| {
            let sampled = sample_features(tape, &features, &points)?;
            head.embed_pixels(tape, &sampled)
        };
        let embeddings = features.into_iter().map(embed_points).collect::<Result<_>>()?;
        Ok(Self { head, labels: labels.collect(), points, point_count, cost_point_count, embeddings })
    }

    /// Returns the logits from which [`compute_costs`](Self::compute_costs) works, for the `queries` of `layer_index`.
    pub fn compute_cost_logits(&self, tape: &mut Tape, layer_index: usize, queries: &Var) -> Result<Var> {
        tape.with_no_grad(|tape| {
            let embeddings = tape.slice(&self.embeddings[layer_index], TOKEN_DIM, 0..self.cost_point_count)?;
            self.head.compute_logits(tape, queries, &embeddings)
        })
    }

    /// Returns the cost of each object of an image and each query, `[objects, queries]`. `logits` has a row for each
    /// query. An object without a mask has a cost of 0.
    pub fn compute_costs(&self, image_index: usize, logits: &[f32]) -> Vec<f32> {
        let query_count = logits.len() / self.cost_point_count;
        let mut costs = vec![0.0; self.labels[image_index].len() * query_count];
        let list_positives =
            |labels: &Vec<f32>| Vec::from_iter((0..self.cost_point_count).filter(|&point| labels[point] > 0.0));
        let positive_points =
            Vec::from_iter(self.labels[image_index].iter().map(|labels| labels.as_ref().map(list_positives)));
        for (query_index, logits) in logits.chunks(self.cost_point_count).enumerate() {
            let probabilities = Vec::from_iter(logits.iter().map(|&logit| sigmoid(logit)));
            let probability_sum: f32 = probabilities.iter().sum();
            let background_loss: f32 = logits.iter().map(|&logit| softplus(logit)).sum();
            for (row, points) in costs.chunks_mut(query_count).zip(&positive_points) {
                let Some(points) = points else { continue };
                let sum_positives = |values: &[f32]| points.iter().map(|&point| values[point]).sum::<f32>();
                let cross_entropy = (background_loss - sum_positives(logits)) / self.cost_point_count as f32;
                let dice = (2.0 * sum_positives(&probabilities) + 1.0) / (probability_sum + points.len() as f32 + 1.0);
                row[query_index] = TERM_WEIGHT * (cross_entropy + 1.0 - dice);
            }
        }
        costs
    }

    pub fn has_mask(&self, image_index: usize, target_index: usize) -> bool {
        self.labels[image_index][target_index].is_some()
    }

    /// Returns the `P` indices into the pool for a mask with `logits` at its points.
    fn select_points(&self, logits: &[f32], has_fixed_matching: bool) -> impl Iterator<Item = usize> {
        let candidate_count = OVERSAMPLING * self.point_count;
        let uncertain_count = count_uncertain_points(self.point_count);
        let mut indices = Vec::from_iter(0..candidate_count);
        if !has_fixed_matching {
            indices.select_nth_unstable_by(uncertain_count, |&first, &second| {
                logits[first].abs().total_cmp(&logits[second].abs())
            });
        }
        indices.into_iter().take(uncertain_count).chain(candidate_count..self.points.len())
    }

    /// Adds the losses of `matches`, which are ordered by image, among the `queries` `[N, 1, Q, C]` of `layer_index`.
    pub fn add_losses(
        &self,
        tape: &mut Tape,
        layer_index: usize,
        queries: &Var,
        matches: &[MaskMatch],
        batch: &Batch,
        group_count: usize,
    ) -> Result<()> {
        let mut image_logits = Vec::new();
        for image_index in 0..batch.targets.len() {
            let rows = matches.iter().filter(|pair| pair.image_index == image_index).map(|pair| pair.query_index);
            let image_queries = tape.slice(queries, 0, image_index..image_index + 1)?;
            let matched_queries = tape.index_select(&image_queries, TOKEN_DIM, &Vec::from_iter(rows))?;
            let embeddings = tape.slice(&self.embeddings[layer_index], 0, image_index..image_index + 1)?;
            image_logits.push(self.head.compute_logits(tape, &matched_queries, &embeddings)?);
        }
        // A rank without images still takes part in the reduction of each loss.
        let pool_logits = match image_logits.is_empty() {
            true => self.head.compute_logits(tape, queries, &self.embeddings[layer_index])?,
            false => tape.cat(&image_logits, TOKEN_DIM)?,
        };
        let pool_size = self.points.len();
        let mut flat_indices = Vec::new();
        let mut labels = Vec::new();
        for (row, (pair, logits)) in
            matches.iter().zip(pool_logits.tensor().as_f32_slice()?.chunks(pool_size)).enumerate()
        {
            let object_labels = self.labels[pair.image_index][pair.target_index].as_ref();
            for point in self.select_points(logits, batch.has_fixed_matching) {
                flat_indices.push(row * pool_size + point);
                labels.push(object_labels.map_or(0.0, |labels| labels[point]));
            }
        }
        let shape = [matches.len(), 1, 1, self.point_count];
        let mut logits = tape.reshape(&pool_logits, [1, 1, 1, matches.len() * pool_size])?;
        logits = tape.index_select(&logits, CHANNEL_DIM, &flat_indices)?;
        logits = tape.reshape(&logits, shape)?;
        let labels = Tensor::new(shape, &labels)?;
        let normalizer = group_count * self.labels.iter().flatten().flatten().count();
        let dice_losses = compute_dice_losses(tape, &logits, &Var::constant(labels.clone()))?;
        tape.add_scalar_loss(LossReduction { name: "mask_dice", weight: TERM_WEIGHT, normalizer }, &dice_losses)?;
        let reduction = LossReduction { name: "mask", weight: TERM_WEIGHT, normalizer: normalizer * self.point_count };
        tape.add_loss(
            reduction,
            &logits,
            &Loss::BinaryCrossEntropy { targets: labels, lengths: vec![1; matches.len()], l1_weight: 0.0 },
        )
    }
}

/// Returns 1 minus the smoothed Dice coefficient of each row of `logits` and `labels`, which are `[M, 1, 1, P]`.
fn compute_dice_losses(tape: &mut Tape, logits: &Var, labels: &Var) -> Result<Var> {
    let probabilities = tape.sigmoid(logits)?;
    let errors = tape.sub(&probabilities, labels)?;
    // With labels of 0 or 1, the absolute errors sum to the two sizes minus twice the intersection.
    let signs = tape.mul_scalar(labels, -2.0).and_then(|doubled| tape.add_scalar(&doubled, 1.0))?;
    let absolute_errors = tape.mul(&errors, &signs)?;
    let numerators = tape.sum(&absolute_errors, &[CHANNEL_DIM])?;
    let sizes = tape.add(&probabilities, labels)?;
    let denominators = tape.sum(&sizes, &[CHANNEL_DIM]).and_then(|sums| tape.add_scalar(&sums, 1.0))?;
    tape.div(&numerators, &denominators)
}
