// SPDX-License-Identifier: MIT OR Apache-2.0

//! What must not compile.
//!
//! A `compile_fail` test passes on any error, so each rule is also compiled without its offending
//! line, and then must build.

macro_rules! program {
    ($attributes:expr, $before:literal, $offence:literal) => {
        concat!(
            "```",
            $attributes,
            "
            use mana_verbs::*;
            let context = Context::open(\"mana_0\").unwrap();
            let pd = context.alloc_pd().unwrap();
            let channel = context.create_channel().unwrap();
            let cq = context.create_cq(8, Some(&channel)).unwrap();
            let qp = pd.create_qp(&cq, &cq, &QpConfig::default()).unwrap();
            let region = pd.register(Buffer::new(8).unwrap(), Access::LOCAL_WRITE).unwrap();
            let mut slice = region.into_slice();
            ",
            $before,
            $offence,
            "\n```"
        )
    };
}

macro_rules! rules {
    ($($name:ident $code:literal: $before:literal, $offence:literal;)*) => {$(
        #[doc = program!("no_run", $before, "")]
        #[doc = program!(concat!("compile_fail,", $code), $before, $offence)]
        mod $name {}
    )*};
}

rules! {
    a_context_outlives_its_domains "E0505":
        "let other = Context::open(\"mana_1\").unwrap(); let child = other.alloc_pd();",
        "drop(other);";
    a_context_outlives_its_cqs "E0505":
        "let other = Context::open(\"mana_1\").unwrap(); let child = other.create_cq(1, None);",
        "drop(other);";
    a_channel_outlives_its_cqs "E0505":
        "let other = context.create_channel().unwrap(); let c = context.create_cq(1, Some(&other));",
        "drop(other);";
    a_cq_outlives_its_qps "E0505": "", "drop(cq);";
    a_domain_outlives_its_qps "E0505":
        "let other = context.alloc_pd().unwrap();
        let child = other.create_qp(&cq, &cq, &QpConfig::default());",
        "drop(other);";
    a_domain_outlives_its_windows "E0505":
        "let other = context.alloc_pd().unwrap(); let child = other.alloc_window(WindowType::One);",
        "drop(other);";
    a_domain_outlives_its_slices "E0505":
        "let other = context.alloc_pd().unwrap();
        let child = other.register(Buffer::new(8).unwrap(), Access::empty()).unwrap().into_slice();",
        "drop(other);";
    a_domain_outlives_requests_even_if_their_qp_is_forgotten "E0505":
        "qp.post_receive([ReceiveRequest::new(0, [slice])]).unwrap(); std::mem::forget(qp);",
        "drop(pd);";
    a_cq_takes_no_buffer_that_ends_before_it "E0597":
        "let other = context.alloc_pd().unwrap();
        let late = other.register(Buffer::new(8).unwrap(), Access::empty()).unwrap().into_slice();",
        "qp.post_receive([ReceiveRequest::new(0, [late])]).unwrap();";
    a_registered_buffer_cannot_be_touched "E0382":
        "let mut buffer = Buffer::new(8).unwrap(); let region = pd.register(buffer, Access::empty());",
        "buffer.write(0, &[1]);";
    a_posted_buffer_cannot_be_written "E0382":
        "qp.post_send([SendRequest::new(0, Operation::Send, [slice])]).unwrap();",
        "slice.write(0, &[1]);";
    a_posted_buffer_cannot_be_read "E0382":
        "qp.post_receive([ReceiveRequest::new(0, [slice])]).unwrap();",
        "slice.to_vec();";
    a_posted_buffer_cannot_be_freed "E0382":
        "qp.post_receive([ReceiveRequest::new(0, [slice])]).unwrap();",
        "drop(slice);";
    a_slice_cannot_be_duplicated "E0277": "", "let twin = <Slice as Clone>::clone(&slice);";
    a_shared_slice_cannot_be_written "E0596": "let shared = &slice;", "shared.write(0, &[1]);";
    raw_requests_need_unsafe "E0133": "", "uverbs::Uverbs::open(\"mana_0\").unwrap();";
}
