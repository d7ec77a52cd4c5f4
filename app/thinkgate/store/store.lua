-- Every operation of the Redis store. It is one script, so that each operation is atomic across replicas.
-- ARGV[1] names the operation, and the rest are its arguments.
local version, bodies, parents, uses, item_ids, items, documents, heads, by_owner, former_owners = unpack(KEYS, OWN_KEYS)

local function alive(id, since)
  local created = call('ZSCORE', ages, id)
  return created and tonumber(created) >= tonumber(since)
end

-- `items` is sorted by text: an item's id, the time its node was made, and the node's key.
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

local function owner_of(id)
  return string.match(id, '^[^:]*')
end

-- `by_owner` is sorted by text: a response's owner, its time, and its id.
local function entry_by_owner(id)
  return owner_of(id) .. '\0' .. string.format('%020.6f', call('ZSCORE', ages, id)) .. '\0' .. id
end

local records = {}

function records.count(id)
  if call('ZADD', by_owner, 0, entry_by_owner(id)) == 0 then return end
  local owner = owner_of(id)
  charge(owner, id, call('HSTRLEN', documents, id))
  local key = call('HGET', heads, id)
  while key and key ~= '' and charge(owner, key, call('HSTRLEN', bodies, key)) do
    key = call('HGET', parents, key)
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
    if not entry then return nil end
    local id = string.match(entry, '%Z+$')
    if call('ZSCORE', ages, id) then return id end
    call('ZREM', by_owner, entry) -- a replica that keeps no count has removed the response
  end
end

function records.remove(id)
  if not call('ZSCORE', ages, id) then return end
  call('ZREM', by_owner, entry_by_owner(id)) -- a full Redis refuses a script whose first write is not a removal
  call('ZREM', ages, id)
  local function release(name, bytes)
    call('DECRBY', size, bytes)
    refund(owner_of(id), name, bytes)
  end
  local key = call('HGET', heads, id)
  release(id, call('HSTRLEN', documents, id))
  call('HDEL', documents, id)
  call('HDEL', heads, id)
  while key and key ~= '' and call('HINCRBY', uses, key, -1) <= 0 do
    local parent, entry = call('HGET', parents, key), call('HGET', item_ids, key)
    if entry then call('ZREM', items, entry) end
    release(key, call('HSTRLEN', bodies, key))
    for _, hash in ipairs({bodies, parents, uses, item_ids}) do call('HDEL', hash, key) end
    key = parent
  end
end

local operations = {}

function operations.version(own)
  if call('EXISTS', version) == 0 then call('SET', version, own) end
  return tonumber(call('GET', version))
end

-- Nodes follow in ARGV, four values each, the last of the conversation first.
function operations.save(id, document, now)
  if call('HSETNX', documents, id, document) == 0 then return 0 end
  call('INCRBY', size, #document)
  call('HSET', heads, id, ARGV[5] or '')
  call('ZADD', ages, now, id)
  for at = 5, #ARGV, 4 do
    if call('HINCRBY', uses, ARGV[at], 1) > 1 then break end
    add_node(ARGV[at], ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], now)
  end
  records.count(id)
  return 1
end

function operations.document(id, since)
  return alive(id, since) and call('HGET', documents, id)
end

function operations.chain(id, since)
  if not alive(id, since) then return false end
  local found, key = {}, call('HGET', heads, id)
  while key ~= '' do
    local body = key and call('HGET', bodies, key)
    if not body then return false end
    found[#found + 1] = {key, body}
    key = call('HGET', parents, key)
  end
  return found
end

function operations.item(item_id)
  local entry = call('ZRANGEBYLEX', items, '[' .. item_id .. '\0', '(' .. item_id .. '\1', 'LIMIT', 0, 1)[1]
  return entry and call('HGET', bodies, string.match(entry, '%x+$')) or false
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

return operations[ARGV[1]](ARGV[2], ARGV[3], ARGV[4])
