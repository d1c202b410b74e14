//! Converts CMUdict to the sorted tables that `src/dictionary.rs` searches in place.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const ARPABET_TO_IPA: &str = "AA:ɑ AE:æ AH:ʌ AH0:ə AO:ɔ AW:aʊ AY:aɪ EH:ɛ ER:ɝ ER0:ɚ EY:e IH:ɪ IY:i OW:o OY:ɔɪ UH:ʊ UW:u \
    B:b CH:ʧ D:d DH:ð F:f G:ɡ HH:h JH:ʤ K:k L:l M:m N:n NG:ŋ P:p R:ɹ S:s SH:ʃ T:t TH:θ V:v W:w Y:j Z:z ZH:ʒ";

const QUERY_MANIFEST: &str = r#"
package = { name = "cmudict-query", edition = "2024" }
lib = { path = "unused.rs" }
dependencies = { cmudict-fast = "=0.8.0" }
workspace = {}
"#;

/// Returns the directory of `cmudict-fast`, which ships the dictionary's file but does not expose it in its API.
///
/// Queries a separate manifest, because `cargo metadata` on the workspace downloads every optional dependency.
fn find_package_directory(output_directory: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let manifest_path = output_directory.join("Cargo.toml");
    fs::write(&manifest_path, QUERY_MANIFEST)?;
    // A lock file from an earlier run could name versions that are no longer in Cargo's cache.
    fs::write(output_directory.join("Cargo.lock"), "version = 4\n")?;
    let output = Command::new(env::var("CARGO")?)
        .args(["metadata", "--offline", "--format-version=1", "--manifest-path"])
        .arg(&manifest_path)
        .output()?;
    if !output.status.success() {
        return Err(format!("`cargo metadata` failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let package_manifest = metadata["packages"]
        .as_array()
        .and_then(|packages| packages.iter().find(|package| package["name"] == "cmudict-fast"))
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("`cargo metadata` did not list the package `cmudict-fast`")?;
    Ok(Path::new(package_manifest).with_file_name(""))
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let package_directory = find_package_directory(&output_directory)?;
    fs::copy(package_directory.join("LICENSE-CMUDICT"), output_directory.join("license.txt"))?;
    let source = fs::read_to_string(package_directory.join("resources/cmudict.dict"))?;
    let symbols: HashMap<_, _> = ARPABET_TO_IPA.split(' ').filter_map(|pair| pair.split_once(':')).collect();
    // The filter excludes alternative pronunciations such as `read(2)`, and words with periods or hyphens.
    let entries: BTreeMap<_, _> = source
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(word, _)| word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'\''))
        .collect();

    let mut words = String::from("\n");
    let mut pronunciations = String::new();
    let mut offsets = vec![[0, 0]];
    for (word, arpabet) in entries {
        for symbol in arpabet.split_ascii_whitespace().take_while(|symbol| !symbol.starts_with('#')) {
            let (base, stress_mark) = match symbol.split_at(symbol.len() - 1) {
                (base, "0") => (base, ""),
                (base, "1") => (base, "ˈ"),
                (base, "2") => (base, "ˌ"),
                _ => (symbol, ""),
            };
            let phoneme = symbols.get(symbol).or_else(|| symbols.get(base));
            pronunciations += stress_mark;
            pronunciations += phoneme.ok_or_else(|| format!("unknown ARPAbet symbol `{symbol}` in `{word}`"))?;
        }
        words.extend([word, "\n"]);
        offsets.push([u32::try_from(words.len() - 1)?, u32::try_from(pronunciations.len())?]);
    }
    let offsets: Vec<u8> = offsets.into_iter().flatten().flat_map(u32::to_le_bytes).collect();
    fs::write(output_directory.join("words.txt"), words)?;
    fs::write(output_directory.join("pronunciations.txt"), pronunciations)?;
    fs::write(output_directory.join("offsets.bin"), offsets)?;
    Ok(())
}
