//! The manual. These modules hold no code.

/// Makes a module of each page of `docs/`, which also compiles the code in it.
macro_rules! pages {
    ($($page:ident)*) => {$(
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        // The pages link to each other as files. Here each is a module.
        #[doc = r#"<script>
            for (const link of document.querySelectorAll('.docblock a[href*=".md"]'))
                link.href = link.getAttribute("href").replace(/^(\w+)\.md/, "../$1/index.html");
        </script>"#]
        pub mod $page {}
    )*};
}

pages! {
        cache children comparison compatibility consul consul_login controller defaults driver errors examples guarantees
    inputs metrics owners performance production projector propagator pruning rbac status testing tokens
    troubleshooting tutorial vault writes
    explorer explorer_cli explorer_reference explorer_scenarios testing_pods
}
