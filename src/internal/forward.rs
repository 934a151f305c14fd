//! Lets a reference or a smart pointer stand in for what it points to.

/// Implements a trait for `&T`, `Box<T>` and `Arc<T>`.
macro_rules! for_pointers {
    ($trait:ident $(<$param:ident>)? { $($body:tt)* }) => {
        #[async_trait::async_trait]
        impl<$($param: Sync,)? T: $trait$(<$param>)? + ?Sized> $trait$(<$param>)? for &T { $($body)* }
        #[async_trait::async_trait]
        impl<$($param: Sync,)? T: $trait$(<$param>)? + ?Sized> $trait$(<$param>)? for Box<T> { $($body)* }
        #[async_trait::async_trait]
        impl<$($param: Sync,)? T: $trait$(<$param>)? + ?Sized> $trait$(<$param>)? for std::sync::Arc<T> { $($body)* }
    };
}
pub(crate) use for_pointers;
