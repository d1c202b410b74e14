//! Runs the binary in an environment without the user's caches, tokens and proxies.

use std::env;
use std::process::{Child, Command, Stdio};

use super::{CommandOutput, TestDirectory};

/// The subcommands that have `--device`.
const DEVICE_SUBCOMMANDS: [&str; 6] = ["train", "check", "eval", "audit", "predict", "speak"];

impl TestDirectory {
    /// Returns the command `checkrail ARGUMENTS`, with `arguments` split at whitespace.
    pub fn build_command(&self, arguments: &str) -> Command {
        // The variable is for a test binary that was copied to another machine.
        let binary = env::var("CHECKRAIL_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_checkrail").into());
        let mut command = Command::new(binary);
        let mut words = arguments.split_whitespace();
        command.args(words.next()).current_dir(self.create_parent_directories("file").parent().unwrap());
        // The endpoint is not an HTTP URL, so every download fails.
        command.env("CHECKRAIL_CACHE", self.path("cache")).env("HF_ENDPOINT", "offline:");
        for (name, _) in env::vars_os() {
            let uppercase_name = name.to_string_lossy().to_uppercase();
            let is_hub_variable =
                ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|prefix| uppercase_name.starts_with(prefix));
            if (is_hub_variable && uppercase_name != "HF_ENDPOINT") || uppercase_name.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.path("huggingface"));
        let has_device_flag = DEVICE_SUBCOMMANDS.iter().any(|subcommand| arguments.starts_with(subcommand));
        match env::var("CHECKRAIL_TEST_DEVICE") {
            Ok(device) if has_device_flag && !arguments.contains("--device") => command
                .args(["--device", &device])
                .envs(env::var("CHECKRAIL_CACHE").map(|cache_directory| ("CHECKRAIL_CACHE", cache_directory))),
            Ok(_) => &mut command,
            Err(_) => command.env("CUDA_VISIBLE_DEVICES", ""),
        };
        command.args(words);
        command
    }

    /// Starts a command in the background, and discards its output.
    pub fn spawn(&self, arguments: &str) -> Child {
        self.build_command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// Runs a command, and asserts that it succeeds.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> CommandOutput {
        self.run_with_status(0, arguments)
    }

    #[track_caller]
    pub fn run_with_status(&self, expected_status: i32, arguments: &str) -> CommandOutput {
        run_expecting_status(expected_status, &mut self.build_command(arguments))
    }

    /// Runs a command whose last arguments, `verbatim_arguments`, may contain whitespace.
    #[track_caller]
    pub fn run_with_arguments(
        &self,
        expected_status: i32,
        arguments: &str,
        verbatim_arguments: &[&str],
    ) -> CommandOutput {
        run_expecting_status(expected_status, self.build_command(arguments).args(verbatim_arguments))
    }

    /// Runs `check ARGUMENTS --json`, and asserts that it succeeds.
    #[track_caller]
    pub fn check(&self, arguments: &str) -> CommandOutput {
        self.run(&format!("check {arguments} --json"))
    }

    /// Runs `check ARGUMENTS --json`, and asserts that it exits with status 1.
    #[track_caller]
    pub fn check_expecting_error(&self, arguments: &str) -> CommandOutput {
        self.run_with_status(1, &format!("check {arguments} --json"))
    }
}

#[track_caller]
pub fn run_expecting_status(expected_status: i32, command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(output.status.code(), Some(expected_status), "{command:?}\n{stderr}{stdout}");
    CommandOutput { stdout, stderr }
}

/// Sends `signal`, a name such as `INT`, to `child`.
pub fn send_signal(child: &Child, signal: &str) {
    run_expecting_status(0, Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]));
}
