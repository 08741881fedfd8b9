//! See [`primfuse_tools::opt`].

fn main() {
    std::process::exit(primfuse_tools::opt(std::env::args_os()))
}
