//! The environment variables of `huggingface_hub`, with its defaults and its order of precedence.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use checkrail_findings::{Code, Finding, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Larger timeouts are clamped, so that a deadline cannot overflow the clock.
const MAX_TIMEOUT: Duration = Duration::from_hours(24 * 365);

pub struct HubEnvironment {
    /// Has no trailing slash.
    pub endpoint: String,
    pub cache_directory: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
    pub metadata_timeout: Timeout,
    pub download_timeout: Timeout,
}

/// The longest time that a request waits for the next byte.
#[derive(Clone, Copy, Debug)]
pub struct Timeout {
    pub duration: Duration,
    /// The variable or flag that determines `duration`.
    pub source: &'static str,
}

/// Returns the value of the first of `names` that is set and not empty.
pub fn read_variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
}

fn read_flag(names: &[&str]) -> bool {
    read_variable(names).is_some_and(|value| matches!(value.to_uppercase().as_str(), "1" | "ON" | "YES" | "TRUE"))
}

/// Like [`read_variable`], with `~` and `$NAME` expanded.
fn read_path(names: &[&str]) -> Option<PathBuf> {
    let value = names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let get_home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, get_home, |name| env::var(name).ok()).into_owned().into())
}

/// A `time_limit` caps the timeout, though never below the default.
fn read_timeout(name: &'static str, time_limit: Option<Duration>) -> Result<Timeout> {
    let text = read_variable(&[name]).unwrap_or("0".into());
    let Some(duration) = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) else {
        return Err(Finding::error(Code::BadSetting, format!("{name} must be a number of seconds, got `{text}`")));
    };
    let duration = if duration.is_zero() { DEFAULT_TIMEOUT } else { duration.min(MAX_TIMEOUT) };
    Ok(match time_limit.map(|limit| limit.max(DEFAULT_TIMEOUT)) {
        Some(limit) if limit < duration => Timeout { duration: limit, source: "--time" },
        _ => Timeout { duration, source: name },
    })
}

fn read_token(token_path: PathBuf) -> Option<String> {
    let clean_token =
        |text: String| Some(text.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty());
    let from_variable = read_variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean_token);
    from_variable.or_else(|| fs::read_to_string(token_path).ok().and_then(clean_token))
}

impl HubEnvironment {
    pub fn read(time_limit: Option<Duration>) -> Result<Self> {
        let user_cache =
            read_path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let hub_home = read_path(&["HF_HOME"]).unwrap_or_else(|| user_cache.join("huggingface"));
        let token_path = read_path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| hub_home.join("token"));
        let endpoint = read_variable(&["HF_ENDPOINT"]).unwrap_or(DEFAULT_ENDPOINT.into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache_directory: read_path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
                .unwrap_or_else(|| hub_home.join("hub")),
            token: if read_flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) { None } else { read_token(token_path) },
            is_offline: read_flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            metadata_timeout: read_timeout("HF_HUB_ETAG_TIMEOUT", time_limit)?,
            download_timeout: read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", time_limit)?,
        })
    }
}
