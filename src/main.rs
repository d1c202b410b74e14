fn main() -> std::process::ExitCode {
    checkrail::cli::main(std::env::args_os()).into()
}
