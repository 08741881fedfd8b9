//! The functions that a CPU kernel may call.

use half::f16;

/// Declares C functions by name alone, since only their addresses are used.
macro_rules! c_functions {
    ($($name:ident)*) => {
        fn c_function(name: &str) -> Option<*const ()> {
            #[allow(clashing_extern_declarations)]
            #[link(name = "m")]
            unsafe extern "C" {
                $(fn $name();)*
            }
            match name {
                $(stringify!($name) => Some($name as *const ()),)*
                _ => None,
            }
        }
    };
}

c_functions! {
    acos acosf acosh acoshf asin asinf asinh asinhf atan atanf atan2 atan2f atanh atanhf cos cosf cosh coshf erf erff
    erfc erfcf exp expf exp2 exp2f expm1 expm1f fma fmaf fmod fmodf hypot hypotf lgamma lgammaf log logf log10 log10f
    log1p log1pf log2 log2f pow powf sin sinf sinh sinhf tan tanf tanh tanhf memcpy memmove memset
}

/// The address of the function that a kernel imports as `name`.
pub(super) fn address(name: &str) -> Option<*const ()> {
    match name.strip_prefix("libm.").unwrap_or(name) {
        "__extendhfsf2" => Some(widen_f16 as *const ()),
        "__truncsfhf2" => Some(narrow_to_f16 as *const ()),
        "__truncdfhf2" => Some(narrow_twice_to_f16 as *const ()),
        name => c_function(name),
    }
}

// An x86 CPU without AVX2 converts `f16` by these calls, which pass it in the low bits of a float register.

extern "C" fn widen_f16(half: f32) -> f32 {
    f16::from_bits(half.to_bits() as u16).into()
}

extern "C" fn narrow_to_f16(single: f32) -> f32 {
    f32::from_bits(f16::from_f32(single).to_bits().into())
}

/// LLVM sometimes joins the two roundings that eager makes of an `f64` into this call.
extern "C" fn narrow_twice_to_f16(double: f64) -> f32 {
    narrow_to_f16(double as f32)
}
