//! Lets a reference or a smart pointer stand in for what it points to.

/// Implements a trait for `&T`, `Box<T>` and `Arc<T>`, with the methods in the body.
///
/// A method with a default would compile without being forwarded, and a pointer would then ignore
/// what `T` does. Clippy refuses that here.
macro_rules! for_pointers {
    ($trait:ident $(<$param:ident>)? { $($body:tt)* }) => {
        #[deny(clippy::missing_trait_methods)]
        #[async_trait::async_trait]
        impl<$($param: Sync,)? T: $trait$(<$param>)? + ?Sized> $trait$(<$param>)? for &T {
            $($body)*
        }

        #[deny(clippy::missing_trait_methods)]
        #[async_trait::async_trait]
        impl<$($param: Sync,)? T: $trait$(<$param>)? + ?Sized> $trait$(<$param>)? for Box<T> {
            $($body)*
        }

        #[deny(clippy::missing_trait_methods)]
        #[async_trait::async_trait]
        impl<$($param: Sync,)? T: $trait$(<$param>)? + ?Sized> $trait$(<$param>)?
            for std::sync::Arc<T>
        {
            $($body)*
        }
    };
}
pub(crate) use for_pointers;
