// SPDX-License-Identifier: GPL-2.0
/*
 * Lets a selftest call the verbs that only kernel users can reach.
 *
 * The module is a client of the RDMA core and knows nothing of the driver
 * below. It holds no reference to that driver: when a device goes, its
 * sessions lose their objects and every later call gives ENODEV.
 */

#include <linux/delay.h>
#include <linux/dma-mapping.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/uaccess.h>

#include "kverbs.h"

struct kverbs_device {
	struct list_head link;
	struct ib_device *device;
	struct list_head sessions;
};

union kverbs_arg {
	/* Every request that creates an object starts with its handle. */
	u32 handle;
	struct kverbs_attach attach;
	struct kverbs_pd pd;
	struct kverbs_cq cq;
	struct kverbs_qp qp;
	struct kverbs_ah ah;
	struct kverbs_mad_agent agent;
	struct kverbs_qp_state state;
	struct kverbs_post post;
	struct kverbs_poll poll;
	struct kverbs_arm arm;
	struct kverbs_events events;
};

static LIST_HEAD(devices);
/* Protects @devices and their lists of sessions. Taken before a session's lock. */
static DEFINE_MUTEX(devices_lock);
static struct ib_client kverbs_client;

struct kverbs_object *kverbs_find(struct kverbs_session *session, u32 handle,
				  enum kverbs_kind kind)
{
	struct kverbs_object *object = xa_load(&session->objects, handle);

	return object && object->kind == kind ? object : NULL;
}

static int create_pd(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_pd *arg)
{
	object->kind = KVERBS_PD;
	object->pd = ib_alloc_pd(session->device, 0);
	if (IS_ERR(object->pd))
		return PTR_ERR(object->pd);

	arg->lkey = object->pd->local_dma_lkey;
	return 0;
}

static int create(struct kverbs_session *session, unsigned int command, union kverbs_arg *arg)
{
	struct kverbs_object *object __free(kfree) = kzalloc_obj(*object);
	int err;

	if (!object)
		return -ENOMEM;
	err = xa_insert(&session->objects, arg->handle, object, GFP_KERNEL);
	if (err)
		return err;

	if (command == KVERBS_CREATE_PD)
		err = create_pd(session, object, &arg->pd);
	else if (command == KVERBS_CREATE_CQ)
		err = kverbs_create_cq(session, object, &arg->cq);
	else if (command == KVERBS_CREATE_QP)
		err = kverbs_create_qp(session, object, &arg->qp);
	else if (command == KVERBS_CREATE_AH)
		err = kverbs_create_ah(session, object, &arg->ah);
	else
		err = kverbs_create_mad_agent(session, object, &arg->agent);

	if (err)
		xa_erase(&session->objects, arg->handle);
	else
		retain_and_null_ptr(object);
	return err;
}

static int destroy(struct kverbs_session *session, u32 handle)
{
	struct kverbs_object *object = xa_load(&session->objects, handle);
	int err = 0;

	if (!object)
		return -ENOENT;

	switch (object->kind) {
	case KVERBS_MAD_AGENT:
		kverbs_destroy_mad_agent(object);
		break;
	case KVERBS_QP:
		err = ib_destroy_qp(object->qp);
		break;
	case KVERBS_AH:
		kverbs_destroy_ah(object);
		break;
	case KVERBS_CQ:
		if (atomic_read(&object->cq->usecnt))
			return -EBUSY;
		kverbs_destroy_cq(object);
		break;
	default:
		if (atomic_read(&object->pd->usecnt))
			return -EBUSY;
		ib_dealloc_pd(object->pd);
	}
	if (!err)
		kfree(xa_erase(&session->objects, handle));
	return err;
}

static int read_events(struct kverbs_session *session, struct kverbs_events *arg)
{
	struct kverbs_object *object = xa_load(&session->objects, arg->handle);

	if (!object)
		return -ENOENT;

	arg->completions = atomic_read(&object->completions);
	arg->errors = atomic_read(&object->errors);
	arg->misplaced = atomic_read(&object->misplaced);
	return 0;
}

static int attach(struct kverbs_session *session, struct kverbs_attach *arg)
{
	struct kverbs_device *entry;

	guard(mutex)(&devices_lock);
	guard(rwsem_write)(&session->lock);
	if (session->device)
		return -EBUSY;
	if (!arg->buffer_size)
		return -EINVAL;

	list_for_each_entry(entry, &devices, link) {
		if (strncmp(dev_name(&entry->device->dev), arg->device, sizeof(arg->device)))
			continue;

		session->buffer = dma_alloc_coherent(entry->device->dma_device, arg->buffer_size,
						     &session->buffer_dma,
						     GFP_KERNEL | __GFP_NOWARN);
		if (!session->buffer)
			return -ENOMEM;
		session->buffer_size = arg->buffer_size;
		session->hold_removal_ms = arg->hold_removal_ms;
		session->device = entry->device;
		list_add(&session->link, &entry->sessions);
		return 0;
	}
	return -ENODEV;
}

static void detach(struct kverbs_session *session)
{
	struct kverbs_object *object;
	unsigned long handle;

	lockdep_assert_held(&devices_lock);
	guard(rwsem_write)(&session->lock);
	if (!session->device)
		return;

	for (enum kverbs_kind kind = 0; kind < KVERBS_KINDS; kind++)
		xa_for_each(&session->objects, handle, object)
			if (object->kind == kind)
				WARN_ON(destroy(session, handle));

	dma_free_coherent(session->device->dma_device, session->buffer_size, session->buffer,
			  session->buffer_dma);
	session->buffer_size = 0;
	session->device = NULL;
	list_del(&session->link);
}

static int change_objects(struct kverbs_session *session, unsigned int command,
			  union kverbs_arg *arg)
{
	guard(rwsem_write)(&session->lock);
	if (!session->device)
		return -ENODEV;
	if (command == KVERBS_DESTROY)
		return destroy(session, arg->handle);
	return create(session, command, arg);
}

static int use_objects(struct kverbs_session *session, unsigned int command, union kverbs_arg *arg)
{
	guard(rwsem_read)(&session->lock);
	if (!session->device)
		return -ENODEV;

	switch (command) {
	case KVERBS_MODIFY_QP:
		return kverbs_modify_qp(session, &arg->state);
	case KVERBS_QUERY_QP:
		return kverbs_query_qp(session, &arg->state);
	case KVERBS_POST:
		return kverbs_post(session, &arg->post);
	case KVERBS_POLL:
		return kverbs_poll(session, &arg->poll);
	case KVERBS_ARM:
		return kverbs_arm(session, &arg->arm);
	case KVERBS_EVENTS:
		return read_events(session, &arg->events);
	case KVERBS_DRAIN_QP:
		return kverbs_drain_qp(session, arg->handle);
	case KVERBS_SEND_MAD:
		return kverbs_send_mad(session, arg->handle);
	case KVERBS_IS_REMOVING:
		return READ_ONCE(session->removing);
	default:
		return -ENOTTY;
	}
}

static long kverbs_ioctl(struct file *file, unsigned int command, unsigned long value)
{
	struct kverbs_session *session = file->private_data;
	union kverbs_arg arg = { .handle = value };
	void __user *user = (void __user *)value;
	size_t size = _IOC_SIZE(command);
	int ret;

	if (size > sizeof(arg))
		return -ENOTTY;
	if (size && copy_from_user(&arg, user, size))
		return -EFAULT;

	switch (command) {
	case KVERBS_ATTACH:
		return attach(session, &arg.attach);
	case KVERBS_CREATE_PD:
	case KVERBS_CREATE_CQ:
	case KVERBS_CREATE_QP:
	case KVERBS_CREATE_AH:
	case KVERBS_CREATE_MAD_AGENT:
	case KVERBS_DESTROY:
		ret = change_objects(session, command, &arg);
		break;
	default:
		ret = use_objects(session, command, &arg);
	}

	if (!ret && (_IOC_DIR(command) & _IOC_READ) && copy_to_user(user, &arg, size))
		return -EFAULT;
	return ret;
}

static ssize_t kverbs_read(struct file *file, char __user *to, size_t count, loff_t *offset)
{
	struct kverbs_session *session = file->private_data;

	guard(rwsem_read)(&session->lock);
	return simple_read_from_buffer(to, count, offset, session->buffer, session->buffer_size);
}

static ssize_t kverbs_write(struct file *file, const char __user *from, size_t count,
			    loff_t *offset)
{
	struct kverbs_session *session = file->private_data;

	guard(rwsem_read)(&session->lock);
	return simple_write_to_buffer(session->buffer, session->buffer_size, offset, from, count);
}

static int kverbs_open(struct inode *inode, struct file *file)
{
	struct kverbs_session *session;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	session = kzalloc_obj(*session);
	if (!session)
		return -ENOMEM;
	init_rwsem(&session->lock);
	xa_init(&session->objects);
	file->private_data = session;
	return 0;
}

static int kverbs_release(struct inode *inode, struct file *file)
{
	struct kverbs_session *session = file->private_data;

	scoped_guard(mutex, &devices_lock)
		detach(session);
	xa_destroy(&session->objects);
	kfree(session);
	return 0;
}

static const struct file_operations kverbs_fops = {
	.owner = THIS_MODULE,
	.open = kverbs_open,
	.release = kverbs_release,
	.read = kverbs_read,
	.write = kverbs_write,
	.unlocked_ioctl = kverbs_ioctl,
};

static struct miscdevice kverbs_misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = KBUILD_MODNAME,
	.fops = &kverbs_fops,
};

static int kverbs_add_device(struct ib_device *device)
{
	struct kverbs_device *entry;

	if (!rdma_protocol_roce(device, KVERBS_PORT) || !device->dma_device)
		return -EOPNOTSUPP;

	entry = kzalloc_obj(*entry);
	if (!entry)
		return -ENOMEM;
	entry->device = device;
	INIT_LIST_HEAD(&entry->sessions);
	ib_set_client_data(device, &kverbs_client, entry);

	guard(mutex)(&devices_lock);
	list_add(&entry->link, &devices);
	return 0;
}

/* Detaches the sessions whose time is up, and tells whether any is left. */
static bool expire_sessions(struct kverbs_device *entry, unsigned int waited_ms)
{
	struct kverbs_session *session, *next;

	guard(mutex)(&devices_lock);
	list_del_init(&entry->link);
	list_for_each_entry_safe(session, next, &entry->sessions, link) {
		WRITE_ONCE(session->removing, true);
		if (waited_ms >= session->hold_removal_ms)
			detach(session);
	}
	return !list_empty(&entry->sessions);
}

static void kverbs_remove_device(struct ib_device *device, void *client_data)
{
	unsigned long start = jiffies;

	while (expire_sessions(client_data, jiffies_to_msecs(jiffies - start)))
		msleep(20);
	kfree(client_data);
}

static struct ib_client kverbs_client = {
	.name = KBUILD_MODNAME,
	.add = kverbs_add_device,
	.remove = kverbs_remove_device,
};

static int __init kverbs_init(void)
{
	int err = ib_register_client(&kverbs_client);

	if (err)
		return err;
	err = misc_register(&kverbs_misc);
	if (err)
		ib_unregister_client(&kverbs_client);
	return err;
}
module_init(kverbs_init);

static void __exit kverbs_exit(void)
{
	misc_deregister(&kverbs_misc);
	ib_unregister_client(&kverbs_client);
}
module_exit(kverbs_exit);

MODULE_DESCRIPTION("Kernel RDMA verbs for the mana_ib selftests");
MODULE_LICENSE("GPL");
