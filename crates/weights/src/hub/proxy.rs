//! Selects the proxy for a URL as Python and curl do. ureq's own selection ignores the URL's scheme.

use ureq::Proxy;
use ureq::http::Uri;

use super::environment::read_variable;

/// Whether the `no_proxy` list contains `*`, the host of `url` (with or without its port), or a parent domain.
fn is_exempt(url: &Uri, no_proxy: &str) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port_suffix = url.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| {
        let domain = entry.strip_suffix(&port_suffix).unwrap_or(entry).trim_start_matches(['*', '.']);
        let prefix = host.strip_suffix(domain).filter(|_| !domain.is_empty());
        entry == "*" || prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    })
}

pub fn select_proxy(url: &Uri) -> Result<Option<Proxy>, ureq::Error> {
    if read_variable(&["no_proxy", "NO_PROXY"]).is_some_and(|no_proxy| is_exempt(url, &no_proxy)) {
        return Ok(None);
    }
    let names = match url.scheme_str() {
        Some("https") => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
    };
    read_variable(&names).map(|proxy_url| Proxy::new(&proxy_url)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_matches_hosts_and_parent_domains() {
        let url = Uri::from_static("https://hub.example.org:8443/file");
        for no_proxy in ["*", "hub.example.org", "a, Example.org", ".example.org", "hub.example.org:8443"] {
            assert!(is_exempt(&url, no_proxy), "{no_proxy}");
        }
        for no_proxy in ["", "a,", "ample.org", "hub.example", "hub.example.org:443"] {
            assert!(!is_exempt(&url, no_proxy), "{no_proxy}");
        }
    }
}
