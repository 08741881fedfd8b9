//! See [`primfuse_tools::run`].

fn main() {
    std::process::exit(primfuse_tools::run(std::env::args_os()))
}
