//! Random number generators that are derived from a key, so that no draw depends on an unrelated earlier one.

use rand::SeedableRng;

pub type Rng = rand::rngs::Xoshiro256PlusPlus;

/// The generator for `purpose` at `indices`, as in `derive_rng(seed, "epoch", [epoch])`. All three are hashed into its
/// state, so changing a `purpose` string changes results, including the validation split of stored runs.
pub fn derive_rng<const N: usize>(seed: u64, purpose: &str, indices: [u64; N]) -> Rng {
    let words = [seed].into_iter().chain(purpose.bytes().map(u64::from)).chain(indices);
    // A folded multiply by the golden-ratio constant. Unlike the standard hasher, it is stable across Rust releases.
    let key = words.fold(1, |key: u64, word| {
        let product = u128::from(key ^ word) * 0x9E37_79B9_7F4A_7C15;
        (product as u64 ^ (product >> 64) as u64).wrapping_add(0x9E37_79B9)
    });
    Rng::seed_from_u64(key)
}
