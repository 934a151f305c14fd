//! Fuzzes the parser that the variable `PARSER` names. CONTRIBUTING.md has the command.
#![no_main]

use std::sync::LazyLock;

use kube_steady::properties::*;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").expect("PARSER is set"));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match &**PARSER {
    "address" => check_address(bytes),
    "description" => check_description(bytes),
    "error" => [403, 404, 504]
        .into_iter()
        .for_each(|code| check_error_response(code, bytes)),
    "page" => check_page(bytes, 1 + bytes.len() % 17),
    "watch" => check_watch(bytes, 1 + bytes.len() % 17),
    "annotations" => check_annotations(bytes),
    other => panic!("there is no parser {other}"),
});
