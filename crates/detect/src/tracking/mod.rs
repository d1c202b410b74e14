//! Gives the objects of a video stable ids, by ByteTrack's method (Zhang et al. 2022): confident detections are matched
//! to the tracks first, and the remaining tracks may then continue with weaker ones.

mod kalman;

use checkrail_engine::Rect;
use kalman::BoxFilter;

use crate::structures::{Instance, Instances};

/// A detection above this score can continue a track.
const WEAK_SCORE: f32 = 0.1;
const MIN_CONFIDENT_IOU: f32 = 0.2;
const MIN_WEAK_IOU: f32 = 0.5;
const MIN_UNCONFIRMED_IOU: f32 = 0.2;
/// It multiplies the IoU of a detection whose class is not the track's. A model can change its mind about a class.
const CLASS_CHANGE_FACTOR: f32 = 0.5;
/// A track ends after this many frames without a detection.
const MAX_MISSED_FRAMES: usize = 30;

struct Track {
    id: u64,
    class: usize,
    filter: BoxFilter,
    /// Whether it has had a second detection, or began in the first frame.
    is_confirmed: bool,
    /// The number of frames since its last detection.
    missed_count: usize,
}

pub struct Tracker {
    score_threshold: f32,
    tracks: Vec<Track>,
    last_id: u64,
    is_first_frame: bool,
}

impl Tracker {
    /// A detection above `score_threshold` can start a track.
    pub fn new(score_threshold: f32) -> Self {
        Self { score_threshold, tracks: Vec::new(), last_id: 0, is_first_frame: true }
    }

    /// The threshold at which to predict the frames.
    pub fn get_min_score(&self) -> f32 {
        self.score_threshold.min(WEAK_SCORE)
    }

    /// Matches the unmatched tracks that satisfy `is_eligible` to the unmatched detections that are confident, or else
    /// weak, with the highest sum of IoUs.
    fn associate(
        &mut self,
        detections: &[Instance],
        ids: &mut [Option<u64>],
        uses_confident: bool,
        min_iou: f32,
        is_eligible: fn(&Track) -> bool,
    ) {
        let is_candidate =
            |&index: &usize| ids[index].is_none() && (detections[index].score > self.score_threshold) == uses_confident;
        let indices = Vec::from_iter((0..detections.len()).filter(is_candidate));
        let mut tracks =
            Vec::from_iter(self.tracks.iter_mut().filter(|track| track.missed_count > 0 && is_eligible(track)));
        let compute_similarity = |track: &Track, rect: &Rect, detection: &Instance| {
            let iou = rect.iou(&detection.rect);
            let factor = if track.class == detection.class { 1.0 } else { CLASS_CHANGE_FACTOR };
            if iou >= min_iou { f64::from(factor * iou) } else { 0.0 }
        };
        let mut similarities = Vec::with_capacity(tracks.len() * indices.len());
        for track in &tracks {
            let rect = track.filter.get_rect();
            similarities.extend(indices.iter().map(|&index| compute_similarity(track, &rect, &detections[index])));
        }
        let (rows, columns) = lsap::solve(tracks.len(), indices.len(), &similarities, true).unwrap_or_default();
        for (row, column) in
            rows.into_iter().zip(columns).filter(|(row, column)| similarities[row * indices.len() + column] > 0.0)
        {
            let track = &mut *tracks[row];
            let detection = &detections[indices[column]];
            track.filter.update(detection.rect);
            track.class = detection.class;
            track.is_confirmed = true;
            track.missed_count = 0;
            ids[indices[column]] = Some(track.id);
        }
    }

    /// Takes the next frame's `detections` above [`get_min_score`](Self::get_min_score). Removes the weak ones that
    /// continue no track, and returns the id of each other one. Ids count from 1.
    pub fn assign_ids(&mut self, detections: &mut Instances) -> Vec<u64> {
        for track in &mut self.tracks {
            track.filter.predict(track.missed_count == 0);
            track.missed_count += 1;
        }
        let mut ids = vec![None; detections.len()];
        self.associate(detections, &mut ids, true, MIN_CONFIDENT_IOU, |track| track.is_confirmed);
        self.associate(detections, &mut ids, false, MIN_WEAK_IOU, |track| {
            track.is_confirmed && track.missed_count == 1
        });
        self.associate(detections, &mut ids, true, MIN_UNCONFIRMED_IOU, |track| !track.is_confirmed);
        self.tracks.retain(|track| track.is_confirmed && track.missed_count <= MAX_MISSED_FRAMES);
        for (&Instance { rect, class, score, .. }, id) in detections.iter().zip(&mut ids) {
            if id.is_none() && score > self.score_threshold {
                self.last_id += 1;
                *id = Some(self.last_id);
                self.tracks.push(Track {
                    id: self.last_id,
                    class,
                    filter: BoxFilter::new(rect),
                    is_confirmed: self.is_first_frame,
                    missed_count: 0,
                });
            }
        }
        self.is_first_frame = false;
        let mut has_id = ids.iter().map(Option::is_some);
        detections.retain(|_| has_id.next() == Some(true));
        ids.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_detection(x: f32, score: f32) -> Instance {
        Instance::new(Rect::new(x, 0.0, x + 20.0, 20.0), 0, score)
    }

    #[test]
    fn objects_that_cross_keep_their_ids_while_one_hides_the_other() {
        let mut tracker = Tracker::new(0.5);
        for frame in 0..60 {
            let [left, right] = [3.0 * frame as f32, 180.0 - 3.0 * frame as f32];
            let visible_count = if (left - right).abs() < 14.0 { 1 } else { 2 };
            let mut detections: Instances =
                [left, right][..visible_count].iter().map(|&x| create_detection(x, 0.9)).collect();
            assert_eq!(tracker.assign_ids(&mut detections), [1, 2][..visible_count], "frame {frame}");
        }
    }

    #[test]
    fn a_weak_detection_continues_a_track_and_starts_none() {
        let mut tracker = Tracker::new(0.5);
        assert_eq!(tracker.assign_ids(&mut vec![create_detection(0.0, 0.9)].into()), [1]);
        let mut detections = Instances::from(vec![create_detection(100.0, 0.3), create_detection(1.0, 0.2)]);
        assert_eq!(tracker.assign_ids(&mut detections), [1]);
        assert_eq!(detections[..], [create_detection(1.0, 0.2)]);
        (0..=MAX_MISSED_FRAMES).for_each(|_| assert_eq!(tracker.assign_ids(&mut Instances::default()), [0; 0]));
        assert_eq!(tracker.assign_ids(&mut vec![create_detection(1.0, 0.9)].into()), [2]);
    }
}
