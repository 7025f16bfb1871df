//! The `tidegate` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tidegate_cli::run(std::env::args_os(), &mut std::io::stdout())
}
