-- Every operation of the Redis store. It is one script, so that each operation is atomic across replicas.
-- ARGV[1] names the operation, and the rest are its arguments. records.py describes the operations and the nodes.
--
--   version        the schema's version
--   documents      a hash: each response's document, by its id
--   heads          a hash: the last node of each response's conversation
--   settings       a hash: the last node of each response's long settings, if it has any
--   ages           a sorted set: the responses, by their time
--   by_owner       a sorted set, by text: a response's owner, its time, and its id
--   bodies         a hash: each node's item, by its key
--   parents        a hash: the node before each node
--   uses           a hash: how many nodes and responses point at each node
--   items          a sorted set, by text: an item's id, the time its node was made, and the node's key
--   item_ids       a hash: each node's entry in `items`
--   former_owners  a hash: the owner that has adopted each former one
--   trial          nothing, outside of `try_writing`
local version, bodies, parents, uses, item_ids, items, documents, heads, by_owner, former_owners, settings, trial =
  unpack(KEYS, OWN_KEYS)

local function is_unexpired(id, since)
  local created = call('ZSCORE', ages, id)
  return created and tonumber(created) >= tonumber(since)
end

local function add_node(key, parent, item_id, body, now)
  call('HSET', bodies, key, body)
  call('HSET', parents, key, parent)
  call('INCRBY', size, #body)
  if item_id ~= '' then
    local entry = item_id .. '\0' .. now .. '\0' .. key
    call('HSET', item_ids, key, entry)
    call('ZADD', items, 0, entry)
  end
end

-- Adds the nodes that are new. They are in ARGV from `first` to `last`, four values each, the chain's end first.
local function add_chain(first, last, now)
  for at = first, last, 4 do
    local key, parent, item_id, body = unpack(ARGV, at, at + 3)
    if call('HINCRBY', uses, key, 1) > 1 then -- A node that is already there has all its ancestors too.
      return
    end
    add_node(key, parent, item_id, body, now)
  end
end

-- The key and the body of each node, the chain's end first. False if a node is missing.
local function read_chain(key)
  local found = {}
  while key ~= '' do
    local body = key and call('HGET', bodies, key)
    if not body then
      return false
    end
    found[#found + 1] = {key, body}
    key = call('HGET', parents, key)
  end
  return found
end

local function owner_of(id)
  return string.match(id, '^[^:]*')
end

local function entry_by_owner(id)
  return owner_of(id) .. '\0' .. string.format('%020.6f', call('ZSCORE', ages, id)) .. '\0' .. id
end

-- What sweeping.lua needs to know about responses.
local records = {}

function records.count(id)
  if call('ZADD', by_owner, 0, entry_by_owner(id)) == 0 then
    return
  end
  local owner = owner_of(id)
  charge(owner, id, call('HSTRLEN', documents, id))
  for _, chain_ends in ipairs({heads, settings}) do
    local key = call('HGET', chain_ends, id)
    while key and key ~= '' and charge(owner, key, call('HSTRLEN', bodies, key)) do
      key = call('HGET', parents, key)
    end
  end
end

function records.has_uncounted()
  return call('ZCARD', by_owner) < call('ZCARD', ages)
end

function records.expired(since)
  return call('ZRANGEBYSCORE', ages, '-inf', '(' .. since, 'LIMIT', 0, SWEEP_BATCH)
end

function records.oldest_of(owner)
  while true do
    local entry = first_entry_of(owner, by_owner)
    if not entry then
      return nil
    end
    local id = string.match(entry, '%Z+$')
    if call('ZSCORE', ages, id) then
      return id
    end
    call('ZREM', by_owner, entry) -- A replica that keeps no count has removed the response.
  end
end

local function release(owner, name, bytes)
  call('DECRBY', size, bytes)
  refund(owner, name, bytes)
end

-- Removes a chain from its end, as far as nothing else needs it.
local function release_chain(owner, key)
  while key and key ~= '' and call('HINCRBY', uses, key, -1) <= 0 do
    local parent = call('HGET', parents, key)
    local entry = call('HGET', item_ids, key)
    if entry then
      call('ZREM', items, entry)
    end
    release(owner, key, call('HSTRLEN', bodies, key))
    for _, hash in ipairs({bodies, parents, uses, item_ids}) do
      call('HDEL', hash, key)
    end
    key = parent
  end
end

function records.remove(id)
  if not call('ZSCORE', ages, id) then
    return
  end
  call('ZREM', by_owner, entry_by_owner(id)) -- A full Redis refuses a script whose first write is not a removal.
  call('ZREM', ages, id)
  release(owner_of(id), id, call('HSTRLEN', documents, id))
  call('HDEL', documents, id)
  for _, chain_ends in ipairs({heads, settings}) do
    release_chain(owner_of(id), call('HGET', chain_ends, id))
    call('HDEL', chain_ends, id)
  end
end

local operations = {}

function operations.version(own)
  if call('EXISTS', version) == 0 then
    call('SET', version, own)
  end
  return tonumber(call('GET', version))
end

function operations.try_writing(filler)
  call('SET', trial, filler)
  call('DEL', trial)
end

-- The nodes of the settings follow in ARGV, and then those of the conversation.
function operations.save(id, document, now, settings_count)
  local first_of_settings = 6
  local first_of_conversation = first_of_settings + 4 * settings_count
  if call('HSETNX', documents, id, document) == 0 then
    return 0
  end
  call('INCRBY', size, #document)
  call('ZADD', ages, now, id)
  call('HSET', heads, id, ARGV[first_of_conversation] or '')
  add_chain(first_of_conversation, #ARGV, now)
  if first_of_conversation > first_of_settings then
    call('HSET', settings, id, ARGV[first_of_settings])
    add_chain(first_of_settings, first_of_conversation - 1, now)
  end
  records.count(id)
  return 1
end

operations.has = is_unexpired

function operations.document(id, since)
  local nodes = is_unexpired(id, since) and read_chain(call('HGET', settings, id) or '')
  if not nodes then
    return false
  end
  local found = {call('HGET', documents, id)}
  for _, node in ipairs(nodes) do
    found[#found + 1] = node[2]
  end
  return found
end

function operations.chain(id, since)
  return is_unexpired(id, since) and read_chain(call('HGET', heads, id))
end

-- The keys follow in ARGV.
function operations.bodies()
  local found = {}
  for at = 2, #ARGV do
    found[at - 1] = call('HGET', bodies, ARGV[at])
  end
  return found
end

function operations.item(item_id)
  local entry = first_entry_of(item_id, items)
  if not entry then
    return false
  end
  local key = string.match(entry, '%x+$')
  return call('HGET', bodies, key)
end

operations.delete = records.remove

function operations.adopt(former, owner)
  call('HSETNX', former_owners, former, owner)
  return call('HGET', former_owners, former)
end

function operations.former_owners()
  return call('HGETALL', former_owners)
end

function operations.sweep(since, max_bytes)
  return sweep(records, since, max_bytes)
end

-- A long conversation has more arguments than `unpack` can give, so `save` reads its nodes from ARGV itself.
return operations[ARGV[1]](ARGV[2], ARGV[3], ARGV[4], ARGV[5])
