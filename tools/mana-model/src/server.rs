// SPDX-License-Identifier: MIT OR Apache-2.0

//! The sockets and threads around the model: vfio-user for QEMU, control requests, and timers.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_PCI_BAR0_REGION_INDEX as BAR0,
    VFIO_PCI_BAR4_REGION_INDEX as BAR4, VFIO_PCI_CONFIG_REGION_INDEX as CONFIG,
    VFIO_PCI_MSIX_IRQ_INDEX as MSIX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use crate::adapter::Adapter;
use crate::pci::{BAR0_SIZE, BAR4_SIZE, CONFIG_SIZE, VECTORS};
use crate::{AdapterSpec, Model};

const MAX_REQUEST: u64 = 4096;

struct State {
    model: Model,
    /// The time until which the timer thread sleeps.
    alarm: Option<Instant>,
}

struct Shared {
    state: Mutex<State>,
    wake_timer: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, action: impl FnOnce(&mut Model) -> T) -> T {
        let State { model, alarm } = &mut *self.lock();
        model.set_time(Instant::now());
        let result = action(model);
        if let Some(deadline) = model.next_deadline()
            && alarm.is_none_or(|alarm| deadline < alarm)
        {
            *alarm = Some(deadline);
            self.wake_timer.notify_one();
        }
        result
    }

    fn run_timers(&self) {
        let mut state = self.lock();
        loop {
            let now = Instant::now();
            state.model.tick(now);
            state.alarm = state.model.next_deadline();
            // Measured from before the tick, so that a slow one cannot starve the other threads.
            state = match state
                .alarm
                .map(|alarm| alarm.saturating_duration_since(now))
            {
                Some(time) => {
                    self.wake_timer
                        .wait_timeout(state, time)
                        .unwrap_or_else(PoisonError::into_inner)
                        .0
                }
                None => self
                    .wake_timer
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    fn serve_control(&self, stream: &UnixStream) -> io::Result<()> {
        let (mut reader, mut writer) = (BufReader::new(stream), stream);
        let mut line = Vec::new();
        while reader
            .by_ref()
            .take(MAX_REQUEST)
            .read_until(b'\n', &mut line)?
            > 0
        {
            let text = String::from_utf8_lossy(&line);
            if line.len() as u64 == MAX_REQUEST && !line.ends_with(b"\n") {
                reader.skip_until(b'\n')?;
                let tag = text.split_whitespace().next();
                let reply = serde_json::json!({"tag": tag, "error": "the request is too long"});
                writer.write_all(format!("{reply}\n").as_bytes())?;
            } else if !text.trim().is_empty() {
                let reply = self.with(|model| model.control(&text));
                writer.write_all(format!("{reply}\n").as_bytes())?;
            }
            line.clear();
        }
        Ok(())
    }
}

/// One adapter, as QEMU sees it.
struct Function {
    shared: Arc<Shared>,
    index: usize,
}

impl Function {
    fn with(&self, action: impl FnOnce(&mut Adapter)) -> io::Result<()> {
        self.shared
            .with(|model| action(&mut model.adapters[self.index]));
        Ok(())
    }
}

impl ServerBackend for Function {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.with(|adapter| match region {
            CONFIG => adapter.config.read(offset as usize, data),
            BAR0 => adapter.read_bar0(offset, data),
            _ => data.fill(0),
        })
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        if region == BAR0 {
            self.shared
                .with(|model| model.write_bar0(self.index, offset, data));
            return Ok(());
        }
        self.with(|adapter| {
            if region == CONFIG && adapter.config.write(offset as usize, data) {
                adapter.reset();
            }
        })
    }

    /// Only RAM comes with a file. The rest is ROM and other devices, which is no place for DMA.
    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        match file.filter(|_| flags.contains(DmaMapFlags::WRITE)) {
            Some(file) => self
                .shared
                .with(|model| model.map(self.index, address, size, file, offset)),
            None => Ok(()),
        }
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        self.with(|adapter| match flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            true => adapter.engine.memory = Default::default(),
            false => adapter.engine.memory.unmap(address, size),
        })
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with(Adapter::reset)
    }

    /// A count of zero disconnects every vector.
    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        if index != MSIX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        let vectors = match count {
            0 => 0..VECTORS,
            _ => start..start.saturating_add(count).min(VECTORS),
        };
        let mut eventfds = eventfds.into_iter();
        self.with(|adapter| {
            for vector in vectors {
                adapter.engine.interrupts.connect(vector, eventfds.next());
            }
        })
    }
}

fn vfio_server(listener: UnixListener) -> vfio_user::Server {
    let irqs = (0..VFIO_PCI_NUM_IRQS).map(|index| IrqInfo {
        index,
        flags: VFIO_IRQ_INFO_EVENTFD,
        count: if index == MSIX { VECTORS } else { 0 },
    });
    let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| {
        let size = match index {
            BAR0 => BAR0_SIZE,
            BAR4 => BAR4_SIZE,
            CONFIG => CONFIG_SIZE as u64,
            _ => 0,
        };
        let region_info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags: VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE,
            index,
            size,
            ..Default::default()
        };
        ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    });
    vfio_user::Server::from_owned_fd(listener.into(), true, irqs.collect(), regions.collect())
}

/// Socket files, which are removed when this is dropped.
#[derive(Default)]
struct Sockets(Vec<PathBuf>);

impl Sockets {
    fn bind(&mut self, path: &Path) -> io::Result<UnixListener> {
        let listener = UnixListener::bind(path).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on {}: {error}", path.display()),
            )
        })?;
        self.0.push(path.to_owned());
        Ok(listener)
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

/// The listening sockets of a model.
pub struct Server {
    adapters: Vec<UnixListener>,
    control: Option<UnixListener>,
    _sockets: Sockets,
}

impl Server {
    /// Listens on each adapter's socket, and on `control`. None of them may exist yet.
    pub fn bind(specs: &[AdapterSpec], control: Option<&Path>) -> io::Result<Self> {
        let mut sockets = Sockets::default();
        Ok(Self {
            adapters: specs
                .iter()
                .map(|spec| sockets.bind(&spec.socket))
                .collect::<io::Result<_>>()?,
            control: control.map(|path| sockets.bind(path)).transpose()?,
            _sockets: sockets,
        })
    }

    /// Serves `model`, made from the same specs, until QEMU has left every adapter. Returns as
    /// [`Model::finish`] does.
    pub fn run(self, model: Model) -> io::Result<Vec<String>> {
        let shared = Arc::new(Shared {
            state: Mutex::new(State { model, alarm: None }),
            wake_timer: Condvar::new(),
        });
        let timers = shared.clone();
        thread::spawn(move || timers.run_timers());
        if let Some(listener) = self.control {
            let shared = shared.clone();
            thread::spawn(move || {
                for stream in listener.incoming().map_while(Result::ok) {
                    let shared = shared.clone();
                    thread::spawn(move || shared.serve_control(&stream));
                }
            });
        }
        thread::scope(|scope| {
            for (index, listener) in self.adapters.into_iter().enumerate() {
                let mut function = Function {
                    shared: shared.clone(),
                    index,
                };
                scope.spawn(move || {
                    // QEMU does not close the socket in good order, so an error is its usual end.
                    _ = vfio_server(listener).run(&mut function);
                    function.with(|adapter| {
                        adapter.reset();
                        adapter.background = Default::default();
                    })
                });
            }
        });
        shared.with(Model::finish)
    }
}
