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
    architecture children comparison compatibility consul controller driver examples glossary
    guarantees performance production rbac testing tutorial writes
    cache consul_login inputs owners projector propagator pruning status tokens vault
}
