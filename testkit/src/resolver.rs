//! A host name with several addresses, with no change to the machine's own settings.

use std::process::Command;

use tempfile::TempDir;

/// Makes a program resolve `redis.test` to 127.0.0.2 and then 127.0.0.1.
pub struct Resolver(TempDir);

impl Resolver {
    /// Compiles a library for the program to preload.
    pub fn build() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("resolver.c"), include_str!("resolver.c")).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-o", "resolver.so", "resolver.c", "-ldl"]);
        assert!(compile.current_dir(folder.path()).status().unwrap().success());
        Self(folder)
    }

    /// The `NAME=value` to put in the program's environment.
    pub fn variable(&self) -> String {
        format!("LD_PRELOAD={}", self.0.path().join("resolver.so").display())
    }
}
