// SPDX-License-Identifier: GPL-2.0

//! Prints each step of the workload.

use std::fmt::Debug;

use mana_selftests::session::{Made, Object, Plan};
use mana_selftests::uverbs::{self, FromBytes, IntoBytes, Request};
use mana_selftests::{json, Context, Device, Model, Result, Session, Value};
use zerocopy::Immutable;

/// What the Ethernet driver sends whenever anyone, at any moment, asks for the link's speed.
const LINK_QUERY: &str = "query_link_config";
/// What the core sends in the background after a netdev has changed.
const GID_CHANGE: &str = "config_ip_addr";

/// Records the steps on one of the two devices.
pub struct Recorder {
    device: &'static str,
    model: Model,
}

impl Recorder {
    pub fn new(device: &'static str) -> Result<Self> {
        let model = Model::adapter(0)?;
        Ok(Self { device, model })
    }

    fn print(
        &self,
        name: &str,
        since: u64,
        outcome: uverbs::Result<String>,
        gids: bool,
    ) -> Result<()> {
        let trace = self.model.commands_since(since)?.0.into_iter();
        let wanted = trace.filter(|c| c.name() != LINK_QUERY && (gids || c.name() != GID_CHANGE));
        let line = json!({
            "step": format!("{}: {name}", self.device),
            "outcome": outcome.as_ref().map_or_else(|errno| format!("{errno:?}"), |_| "ok".into()),
            "result": outcome.unwrap_or_default(),
            "commands": wanted.map(|command| command.0).collect::<Value>(),
        });
        println!("{line}");
        Ok(())
    }

    fn record<T>(
        &self,
        name: &str,
        action: impl FnOnce() -> uverbs::Result<T>,
        show: impl FnOnce(&T) -> String,
    ) -> Result<uverbs::Result<T>> {
        let since = self.model.next_seq()?;
        let result = action();
        self.print(
            name,
            since,
            result.as_ref().map(show).map_err(|errno| *errno),
            false,
        )?;
        Ok(result)
    }

    /// Records an action and its result, whether or not it succeeds.
    pub fn step<T: Debug>(
        &self,
        name: &str,
        action: impl FnOnce() -> uverbs::Result<T>,
    ) -> Result<()> {
        self.record(name, action, |result| format!("{result:#?}"))
            .map(drop)
    }

    /// Records an action that must succeed, because the workload needs its result.
    pub fn with_result<T>(
        &self,
        name: &str,
        action: impl FnOnce() -> uverbs::Result<T>,
    ) -> Result<T> {
        self.record(name, action, |_| String::new())?
            .context(name.to_owned())
    }

    /// Records the end of an object that is destroyed by dropping it.
    pub fn destroy<T>(&self, name: &str, object: T) -> Result<()> {
        self.step(&format!("destroy {name}"), || {
            drop(object);
            Ok(())
        })
    }

    /// Records an action that changes the GID table, and waits for that itself.
    pub fn with_gids(&self, name: &str, action: impl FnOnce() -> Result<()>) -> Result<()> {
        let since = self.model.next_seq()?;
        action()?;
        self.print(name, since, Ok(String::new()), true)
    }

    /// Records a probe of `device`, after a removal that is not recorded.
    pub fn probe(&self, device: &Device) -> Result<()> {
        let mut since = 0;
        device.rebind(|| self.model.next_seq().map(|seq| since = seq))?;
        self.print("probe", since, Ok(String::new()), true)
    }

    /// Records a removal of `device`, before a probe that is not recorded.
    pub fn remove(&self, device: &Device) -> Result<()> {
        let since = self.model.next_seq()?;
        device.rebind(|| self.print("remove", since, Ok(String::new()), true))
    }

    /// Records a creation, whether or not it succeeds.
    pub fn try_create<R, I, O>(
        &self,
        name: &str,
        session: &Session,
        plan: Plan<R, I, O>,
    ) -> Result<uverbs::Result<Made<R::Response, O>>>
    where
        R: Request<Response: Debug>,
        I: IntoBytes + Immutable,
        O: IntoBytes + FromBytes + Debug,
    {
        let show = |made: &Made<R::Response, O>| format!("{:#?}\n{:#?}", made.core, made.driver);
        self.record(&format!("create {name}"), || session.create(plan), show)
    }

    /// Records a creation that must succeed.
    pub fn create<R: Request<Response: Debug>, O: IntoBytes + FromBytes + Debug>(
        &self,
        name: &str,
        session: &Session,
        plan: Plan<R, impl IntoBytes + Immutable, O>,
    ) -> Result<Made<R::Response, O>> {
        self.try_create(name, session, plan)?
            .context(name.to_owned())
    }

    /// Records a creation and, if that succeeds, the object's destruction.
    pub fn life(
        &self,
        name: &str,
        session: &Session,
        plan: Plan<
            impl Request<Response: Debug + Object>,
            impl IntoBytes + Immutable,
            impl IntoBytes + FromBytes + Debug,
        >,
    ) -> Result<()> {
        match self.try_create(name, session, plan)? {
            Ok(made) => self.step(&format!("destroy {name}"), || session.destroy(&made)),
            Err(_) => Ok(()),
        }
    }
}
