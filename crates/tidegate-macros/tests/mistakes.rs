//! What the compiler says of a wrong attribute. The `tidegate` crate tests the right ones.

#[test]
fn mistakes_are_compile_errors_at_their_place() {
    trybuild::TestCases::new().compile_fail("tests/ui/mistakes.rs");
}
